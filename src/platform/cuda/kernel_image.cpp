// Embeds the compiled copy_kernel.cu.
asm(".pushsection .rodata\n"
    ".balign 64\n"
    ".globl tensorferry_copy_kernel\n"
    ".hidden tensorferry_copy_kernel\n"
    "tensorferry_copy_kernel:\n"
    ".incbin \"" TENSORFERRY_FATBIN
    "\"\n"
    ".popsection\n");
