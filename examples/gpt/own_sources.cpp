// The assembler copies the file in; as a C++ literal it would take seconds to compile.
asm(".pushsection .rodata\n"
    ".global retape_own_sources\n"
    "retape_own_sources: .incbin \"" RETAPE_OWN_SOURCES
    "\"\n"
    ".byte 0\n"
    ".popsection");
