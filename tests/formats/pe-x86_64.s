# What MSVC, Windows' own assembly and mingw's runtime do, and clang does not.
    .intel_syntax noprefix
    .text
    .globl RtlUserThreadStart, linux_exit, by_hand, __chkstk, ___chkstk_ms

    .seh_proc RtlUserThreadStart
RtlUserThreadStart:
    sub rsp, 32
    .seh_stackalloc 32
    .seh_endprologue
    call begin
    int3
    .seh_endproc

linux_exit:
    xor edi, edi
    mov eax, 231
    syscall
    int3

# mingw's has no entry, though it pushes.
__chkstk:
___chkstk_ms:
    push rcx
    push rax
    lea rcx, [rsp + 24]
    pop rax
    pop rcx
    ret

    .seh_proc by_hand
by_hand:
    push rbp
    .seh_pushreg rbp
    push rsi
    .seh_pushreg rsi
    sub rsp, 56
    .seh_stackalloc 56
    lea rsi, [rsp + 16]
    .seh_setframe rsi, 16
    .seh_endprologue
    sub rsp, 64
    call homes
    call chained
    call has_cold_part
    call tail_through_register
    call thunk
    call keeps_rsi_without_an_entry
    # What the processor pushes for an interrupt. The call adds rip.
    mov rax, rsp
    mov ecx, ss
    push rcx
    push rax
    pushfq
    mov ecx, cs
    push rcx
    call interrupt
    lea rsp, [rsi + 40]
    pop rsi
    pop rbp
    ret
    .seh_endproc

# Saves registers in its caller's home area, and restores them through r11.
    .seh_proc homes
homes:
    mov [rsp + 8], rsi
    mov [rsp + 16], rbp
    push rdi
    .seh_pushreg rdi
    sub rsp, 48
    .seh_stackalloc 48
    .seh_savereg rsi, 64
    .seh_savereg rbp, 72
    movaps [rsp + 32], xmm6
    .seh_savexmm xmm6, 32
    .seh_endprologue
    xor esi, esi
    xor ebp, ebp
    call leaf
    lea r11, [rsp + 48]
    mov rsi, [r11 + 16]
    mov rbp, [r11 + 24]
    mov rsp, r11
    pop rdi
    rep ret
    .seh_endproc

# Saves rsi on one path only, which has an entry of its own. The last entry stands for the first.
chained:
    push rbx
    sub rsp, 48
.Lsaves:
    mov [rsp + 32], rsi
    xor esi, esi
    call leaf
    mov rsi, [rsp + 32]
    jmp .Lrest
.Lrest:
    call leaf
    add rsp, 48
    pop rbx
    ret
.Lchained_end:

    .section .pdata$chained, "dr"
    .p2align 2
    .rva chained, .Lsaves, .Lchained_info
    .rva .Lsaves, .Lrest, .Lsaves_info
    .rva .Lrest, .Lchained_end, .Lfirst_entry + 1
    .section .xdata
    .p2align 2
.Lchained_info:
    .byte 1, 5, 2, 0,  5, 0x52,  1, 0x30
.Lsaves_info:
    .byte 0x21, 5, 2, 0,  5, 0x64, 4, 0
.Lfirst_entry:
    .rva chained, .Lsaves, .Lchained_info
    .text

# As GCC splits a function: the jumps between the parts are no tail calls.
    .seh_proc has_cold_part
has_cold_part:
    push rbx
    .seh_pushreg rbx
    sub rsp, 32
    .seh_stackalloc 32
    .seh_endprologue
    jmp has_cold_part.cold
.Lback:
    add rsp, 32
    pop rbx
    jmp leaf
    .seh_endproc

    .seh_proc has_cold_part.cold
has_cold_part.cold:
    .seh_stackalloc 40
    .seh_savereg rbx, 32
    .seh_endprologue
    call leaf
    jmp .Lback
    .seh_endproc

    .seh_proc tail_through_register
tail_through_register:
    push rbx
    .seh_pushreg rbx
    .seh_endprologue
    lea rax, [rip + 1f]
    jmp rax
1:  lea rax, [rip + leaf]
    pop rbx
    rex64 jmp rax
    .seh_endproc

thunk:
    jmp [rip + .Lslot]

# Assembly with no entry. Its caller's frame is found by rsi, which System V would not preserve.
keeps_rsi_without_an_entry:
    push rsi
    sub rsp, 32
    xor esi, esi
    call leaf
    add rsp, 32
    pop rsi
    ret

    .seh_proc interrupt
interrupt:
    .seh_pushframe
    push rbx
    .seh_pushreg rbx
    sub rsp, 32
    .seh_stackalloc 32
    .seh_endprologue
    call leaf
    add rsp, 32
    pop rbx
    iretq
    .seh_endproc

    .data
.Lslot:
    .quad leaf

    .section .drectve
    .ascii " -export:RtlUserThreadStart"
