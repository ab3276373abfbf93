    .intel_syntax noprefix
    .text
    .globl _RtlUserThreadStart, _linux_exit, _by_hand, ___chkstk_ms

_RtlUserThreadStart:
    call _begin
    int3

_linux_exit:
    xor ebx, ebx
    mov eax, 252
    int 0x80
    int3

___chkstk_ms:
    push ecx
    push eax
    lea ecx, [esp + 12]
    pop eax
    pop ecx
    ret

# No CFI, a stack that is aligned to four bytes only, and a callee that pops its arguments.
_by_hand:
    push ebx
    push 1
    push 2
    call "_pops@8"
    push eax
    call _leaf
    add esp, 4
    pop ebx
    ret

    .globl "_pops@8"
"_pops@8":
    push dword ptr [esp + 4]
    call _leaf
    pop ecx
    ret 8
