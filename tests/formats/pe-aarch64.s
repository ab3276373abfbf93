// What MSVC and Windows' own assembly do, and clang does not.
    .text
    .globl RtlUserThreadStart, linux_exit, by_hand, __chkstk
    .p2align 2

    .seh_proc RtlUserThreadStart
RtlUserThreadStart:
    .seh_endprologue
    bl begin
    brk 0
    .seh_endproc

linux_exit:
    mov x0, 0
    mov x8, 94
    svc 0
    brk 0

__chkstk:
    ret

    .macro entry function, data
    .section .pdata$by_hand, "dr"
    .p2align 2
    .long \function@IMGREL, \data
    .text
    .endm

    // Flag 1 has a prologue and an epilogue, and 2 neither. The sizes are in bytes.
    .macro packed function, flag, length, vectors, general, homes, chain, size
    entry \function, (\flag | \length | \vectors << 13 | \general << 16 | \homes << 20 | \chain << 21 | \size << 19)
    .endm

by_hand:
    pacibsp
    stp x29, x30, [sp, -16]!
    mov x29, sp
    bl homes
    bl x19_and_lr
    bl large_chained
    bl split
    bl has_cookie
    ldp x29, x30, [sp], 16
    autibsp
    ret
    packed by_hand, 1, 44, 0, 0, 0, 2, 16

homes:
    stp x19, x20, [sp, -128]!
    stp x21, x30, [sp, 16]
    stp d8, d9, [sp, 32]
    str d10, [sp, 48]
    stp x0, x1, [sp, 56]
    stp x2, x3, [sp, 72]
    stp x4, x5, [sp, 88]
    stp x6, x7, [sp, 104]
    sub sp, sp, 32
    bl leaf
    add sp, sp, 32
    ldr d10, [sp, 48]
    ldp d8, d9, [sp, 32]
    ldp x21, x30, [sp, 16]
    ldp x19, x20, [sp], 128
    ret
    packed homes, 1, 64, 2, 3, 1, 1, 160

x19_and_lr:
    sub sp, sp, 16
    stp x19, x30, [sp]
    sub sp, sp, 16
    bl leaf
    add sp, sp, 16
    ldp x19, x30, [sp]
    add sp, sp, 16
    ret
    packed x19_and_lr, 1, 32, 0, 1, 0, 1, 32

large_chained:
    str x19, [sp, -16]!
    sub sp, sp, 4080
    sub sp, sp, 32
    stp x29, x30, [sp]
    add x29, sp, 0
    b .Lfragment
.Lback:
    ldp x29, x30, [sp]
    add sp, sp, 32
    add sp, sp, 4080
    ldr x19, [sp], 16
    ret
    packed large_chained, 1, 44, 0, 1, 0, 3, 4128
.Lfragment:
    bl leaf
    b .Lback
    packed .Lfragment, 2, 8, 0, 1, 0, 3, 4128

// The second part saves more, and ends with the epilogue of the whole.
split:
    stp x29, x30, [sp, -48]!
    bl leaf
    entry split, .Lsplit_info@IMGREL
.Lsecond:
    stp x19, x20, [sp, 16]
    stp x21, x22, [sp, 32]
    bl leaf
    ldp x21, x22, [sp, 32]
    ldp x19, x20, [sp, 16]
    ldp x29, x30, [sp], 48
    ret
    entry .Lsecond, .Lsecond_info@IMGREL

// The helpers that guard a stack move their caller's sp.
has_cookie:
    stp x29, x30, [sp, -16]!
    bl push_cookie
    bl leaf
    bl pop_cookie
    ldp x29, x30, [sp], 16
    ret
    entry has_cookie, .Lcookie_info@IMGREL
    // The stepper takes a short jump that leaves sp changed for a branch, and not for a return.
    .space 128
push_cookie:
    sub sp, sp, 16
    str xzr, [sp, 8]
    ret
    entry push_cookie, .Lpush_info@IMGREL
pop_cookie:
    ldr x16, [sp, 8]
    add sp, sp, 16
    ret
    entry pop_cookie, .Lpop_info@IMGREL

    // Instructions, the index of the one epilogue's codes or -1 for none, and words of codes.
    .macro header instructions, epilogue, words
    .if \epilogue < 0
    .long \instructions | \words << 27
    .else
    .long \instructions | 1 << 21 | \epilogue << 22 | \words << 27
    .endif
    .endm

    .section .xdata, "dr"
    .p2align 2
.Lsplit_info:
    header 2, -1, 1
    .byte 0x85, 0xe4, 0xe3, 0xe3 // save_fplr_x, end
.Lsecond_info:
    header 7, 6, 3
    .byte 0xe6, 0xc8, 0x02, 0xe5, 0x85, 0xe4 // save_next, save_regp, end_c, save_fplr_x, end
    .byte 0xe6, 0xc8, 0x02, 0x85, 0xe4, 0xe3
.Lcookie_info:
    header 6, 0, 1
    .byte 0x01, 0x81, 0xe4, 0xe3 // alloc_s, save_fplr_x, end
.Lpush_info:
    header 3, -1, 1
    .byte 0x01, 0xe4, 0xe3, 0xe3
.Lpop_info:
    header 3, 1, 1
    .byte 0xe4, 0x01, 0xec, 0xe4 // end; then alloc_s, clear_unwound_to_call, end

    .section .drectve
    .ascii " -export:RtlUserThreadStart"
