"""Compiles every kernel into one object file, which needs neither Numba nor Python to run."""

import importlib
import json
import pkgutil
import sys
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import cgutils

from hpcopt.backend.cpu import target
from hpcopt.backend.cpu.kernels.language import I8, I32, KERNELS, Value, call
from hpcopt.backend.cpu.kernels.threads import ENTRY

_C_LIBRARY = {"clock_gettime", "log", "logf", "sched_yield", "sqrt", "sqrtf"}
_FLUSH_DENORMALS = 0x8040


def _set_float_mode(builder: Value, mode: Value) -> None:
    slot = builder.bitcast(cgutils.alloca_once_value(builder, mode), I8.as_pointer())
    call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), slot)


def _flush_denormals(builder: Value) -> Value:
    """They cost some x86 processors a hundred cycles each. Returns the mode to restore."""
    slot = cgutils.alloca_once(builder, I32)
    call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), builder.bitcast(slot, I8.as_pointer()))
    before = builder.load(slot)
    _set_float_mode(builder, builder.or_(before, I32(_FLUSH_DENORMALS)))
    return before


def _write_entry(module: ir.Module, name: str, compiled: Any) -> None:
    """Writes a C function that unpacks the arguments and calls the kernel."""
    context, parameters = compiled.target_context, compiled.signature.args
    entry = ir.Function(module, ENTRY, f"hpcopt_{name}")
    builder = ir.IRBuilder(entry.append_basic_block())
    packed, *task = entry.args
    layout = ir.LiteralStructType([context.get_value_type(each) for each in parameters[1:]])
    arguments = cgutils.unpack_tuple(
        builder, builder.load(builder.bitcast(packed, layout.as_pointer()), align=1)
    )
    values = [cgutils.make_anonymous_struct(builder, task), *arguments]
    before = _flush_denormals(builder) if target.IS_X86 else None
    context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, values)
    if before is not None:
        _set_float_mode(builder, before)
    builder.ret_void()


def _prune(module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    """Drops what no entry reaches, and refuses what a process without Numba could not link."""
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and not symbol.name.startswith("hpcopt_"):
            symbol.linkage = "internal"
    passes = llvm.create_new_module_pass_manager()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    needed = {
        symbol.name for symbol in (*module.functions, *module.global_variables) if symbol.is_declaration
    }
    if foreign := {name for name in needed - _C_LIBRARY if not name.startswith("llvm.")}:
        raise RuntimeError(f"the kernels need Numba's runtime for {sorted(foreign)}")


def build() -> tuple[dict[str, list[str]], bytes]:
    """Returns the annotations of each kernel's arguments, and the object file."""
    for source in pkgutil.iter_modules([str(Path(__file__).parent)]):
        importlib.import_module(f"{__package__}.{source.name}")
    machine, entries = target.machine(), ir.Module()
    annotations, modules = {}, []
    for name, dispatcher in KERNELS.items():
        hints = dispatcher.py_func.__annotations__
        annotations[name] = [hint.__name__ for key, hint in hints.items() if key not in ("task", "return")]
        (parameters,) = dispatcher.signatures
        _write_entry(entries, name, dispatcher.overloads[parameters])
        modules.append(llvm.parse_assembly(dispatcher.inspect_llvm(parameters)))
    entries.triple, entries.data_layout = modules[0].triple, modules[0].data_layout
    linked = llvm.parse_assembly(str(entries))
    for module in modules:
        linked.link_in(module)
    _prune(linked, machine)
    return annotations, machine.emit_object(linked)


if __name__ == "__main__":
    hints, code = build()
    sys.stdout.buffer.write(json.dumps(hints).encode() + b"\n" + code)
