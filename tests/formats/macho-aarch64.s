    .text
    .globl _thread_start, _linux_exit, _by_hand, _binder, ___chkstk_darwin
    .p2align 2

_thread_start:
    bl _begin
    brk 0

_linux_exit:
    mov x0, 0
    mov x8, 94
    svc 0
    brk 0

___chkstk_darwin:
    ret

// Stands in for `dyld_stub_binder`. It binds nothing, and takes every import for `leaf`.
_binder:
    add sp, sp, 16
    b _leaf

// Signs its return address, as arm64e does.
_by_hand:
    .cfi_startproc
    pacibsp
    stp x29, x30, [sp, -16]!
    mov x29, sp
    .cfi_def_cfa x29, 16
    .cfi_offset x30, -8
    .cfi_offset x29, -16
    bl _needs_dwarf
    bl _has_no_encoding
    ldp x29, x30, [sp], 16
    .inst 0xd65f0fff // retab
    .cfi_endproc

// No encoding saves lr without a frame. As a compiler for macOS would, it describes only the body.
_needs_dwarf:
    .cfi_startproc
    sub sp, sp, 48
    stp x20, x19, [sp, 16]
    stp x29, x30, [sp, 32]
    .cfi_def_cfa_offset 48
    .cfi_offset x30, -8
    .cfi_offset x29, -16
    .cfi_offset x19, -24
    .cfi_offset x20, -32
    mov x29, 0
    bl _leaf
    ldp x29, x30, [sp, 32]
    ldp x20, x19, [sp, 16]
    add sp, sp, 48
    ret
    .cfi_endproc

_has_no_encoding:
    str x30, [sp, -16]!
    bl _leaf
    ldr x30, [sp], 16
    ret

    .subsections_via_symbols
