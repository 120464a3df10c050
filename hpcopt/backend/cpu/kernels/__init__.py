"""The Numba sources of the CPU kernels, imported only to compile them. They are written in a small language:

    @kernel
    def add_bias(task: Task, x: Matrix, bias: Row) -> None:
        for row in range(*share(task, x.rows)):      # this call's part of the rows
            for at in range(0, x.columns, LANES):    # a vector register at a time
                x[row, at] += bias[0, at]            # in fp32, whatever the arrays store

- `Pool.run("add_bias", parts, x, bias)` calls a `@kernel` once for each part. Its annotations say how the
  arguments arrive (arguments.py).
- Kernels call `@subroutine`s, compiled once for their annotated types, and `@inline` functions. An
  `@instruction` writes LLVM's instructions itself; callers leave out its `builder` (language.py).
- `matrix[row, at]` reads or writes LANES values. Past the row's end it reads 0 and writes nothing, so loops need
  no tail; `up_to` moves that end. `None` arrives as a matrix with no columns (matrix.py).
- `Floats` is a bare pointer into scratch memory, for `load` and `store`, which check nothing.
- Vectors have `+ - * /`, comparisons for `where`, `fma`, `exp`, and folds such as `lane_sum` (vectors.py).
- `product` multiplies small blocks (tiles.py), of fp32 or of bf16 pairs (pairs.py).
- Nothing may allocate or raise, and a result may depend on `task.part` but never on `task.thread`.

Vectors are explicit and there are no fast-math flags: kernels need no help from the auto-vectoriser when arrays
overlap, NaN and infinity propagate, and a value is rounded the same wherever in an array it lies.
"""
