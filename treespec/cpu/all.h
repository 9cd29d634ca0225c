/* Every kernel, for the instruction set of the file that includes this. */
#include "tasks.h"

#include "lines.h"

#include "attention.h"
#include "product.h"
#include "rowwise.h"

#include "experts.h"
#include "recurrent.h"

#include "pass.h"

TARGET static bool multiply_alone(const ts_product_job *job, ts_threads threads) {
    return run_team(multiply, job, threads, 0, product_work(job));
}

TARGET static bool pack_alone(const ts_packing_job *job, ts_threads threads) {
    return run_team(pack, job, threads, 0, packing_work(job));
}

TARGET static bool attend_alone(const ts_attention_job *job, ts_threads threads) {
    return run_team(attend, job, threads, 0, attention_work(job));
}

TARGET static bool map_rows_alone(const ts_rowwise_job *job, ts_threads threads) {
    return run_team(map_rows, job, threads, 0, (double)lines_of(job) * job->size);
}

TARGET static bool run_pass(const ts_pass *pass, ts_threads threads, ts_scratch *scratch) {
    return run_team(lead_pass, pass, threads, scratch, pass->multiplications);
}

#define KERNELS(name) {name, multiply_alone, pack_alone, attend_alone, map_rows_alone, run_pass}
