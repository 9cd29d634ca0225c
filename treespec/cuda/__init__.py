"""Private: the CUDA kernels and their launcher.

Each kernel reads its inputs once, and waits for about one dependent load at each depth of a tree.

- Greedy acceptance gives a small batch a block for each part of each row, and then one for each
  request. A large batch reads only the visited rows.
- Sampling up to 256 rows gives a warp to each chunk of every row, and then a block to each row.
  With more rows, a request has a block. Later passes reread only the chunks that have weight.
- `prune` and `best_first` give a request a block in shared memory, and one warp past 1,024 rows.
- Compaction has a block for each 2 KiB of a slot, in every array and request.
- `attention_mask` works by tiles of the output, and `bit_mask` has a warp for each row.
- The walk, `truncate` and `assign` have a warp for each request, and the rest a thread an element.
"""
