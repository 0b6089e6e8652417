"""From arithmetic to machine code: a typed builder of LLVM IR, vector math, and the loader."""
