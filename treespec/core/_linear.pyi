PANEL_COLUMNS: int

def multiply(
    inputs: int,
    rows: int,
    panels: int,
    shape: tuple[int, ...],
    outputs: int,
    parallel: int,
    threads: int,
) -> None: ...
