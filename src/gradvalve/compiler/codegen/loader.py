"""Turning a module of IR into code that can be called, and freeing it again."""

import ctypes
import functools
import itertools
from typing import Any

import llvmlite.binding as llvm

from gradvalve.compiler.codegen.builder import Module
from gradvalve.compiler.codegen.target import Target, runnable_targets

_LIBRARY_NUMBERS = itertools.count()


@functools.cache
def _initialize(foreign: bool) -> None:
    if foreign:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    else:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()


def _machine(target: Target) -> Any:
    _initialize(foreign=target.architecture != runnable_targets()[0].architecture)
    # The small code model reaches constants in one instruction. It needs code and constants to
    # lie close together, which JITLink guarantees.
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2, reloc="pic", codemodel="small", jit=True
    )


@functools.cache
def _linker() -> Any:
    linker = llvm.create_lljit_compiler(use_jit_link=True)
    # Code may be running on other threads while the interpreter exits, so this is never destroyed.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(linker))
    return linker


def assembly(module: Module) -> str:
    """Verifies a module and compiles it to assembly text, for any target, runnable or not."""
    with llvm.create_context() as context, llvm.parse_assembly(module.text(), context) as parsed:
        parsed.verify()
        return str(_machine(module.target).emit_assembly(parsed))


class LoadedCode:
    """The machine code of a module. It is freed with this object."""

    def __init__(self, module: Module) -> None:
        machine = _machine(module.target)
        # A context keeps every constant that it ever saw, so each module gets its own.
        with (
            llvm.create_context() as context,
            llvm.parse_assembly(module.text(), context) as parsed,
        ):
            parsed.data_layout = str(machine.target_data)
            parsed.verify()
            image = machine.emit_object(parsed)
        library = llvm.JITLibraryBuilder().add_object_img(image).add_current_process()
        for name in module.functions:
            library.export_symbol(name)
        self._tracker = library.link(_linker(), f"gradvalve{next(_LIBRARY_NUMBERS)}")
        self.addresses: dict[str, int] = {name: self._tracker[name] for name in module.functions}

    def free(self) -> None:
        """Unloads the code now."""
        self._tracker.close()

    def keep_for_ever(self) -> None:
        """Leaves the code in place even at exit, for threads that may still be running it."""
        self._tracker.detach()
