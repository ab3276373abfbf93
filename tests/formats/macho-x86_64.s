    .intel_syntax noprefix
    .text
    .globl _thread_start, _linux_exit, _by_hand, _binder, ____chkstk_darwin

_thread_start:
    call _begin
    ud2

_linux_exit:
    xor edi, edi
    mov eax, 231
    syscall
    ud2

____chkstk_darwin:
    ret

# Stands in for `dyld_stub_binder`. It binds nothing, and takes every import for `leaf`.
_binder:
    add rsp, 16
    jmp _leaf

_by_hand:
    .cfi_startproc
    push rbp
    .cfi_def_cfa_offset 16
    .cfi_offset rbp, -16
    mov rbp, rsp
    .cfi_def_cfa_register rbp
    call _needs_dwarf
    call _has_no_encoding
    pop rbp
    ret
    .cfi_endproc

# No encoding has a frame in rbx. As a compiler for macOS would, it leaves out the epilogue.
_needs_dwarf:
    .cfi_startproc
    push rbx
    .cfi_def_cfa_offset 16
    .cfi_offset rbx, -16
    mov rbx, rsp
    .cfi_def_cfa_register rbx
    and rsp, -64
    call _leaf
    mov rsp, rbx
    pop rbx
    ret
    .cfi_endproc

_has_no_encoding:
    push rbp
    xor ebp, ebp
    call _leaf
    pop rbp
    ret

    .subsections_via_symbols
