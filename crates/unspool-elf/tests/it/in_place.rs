//! A thread's stack, read where it is.

use std::hint::black_box;

use unspool::Memory;
use unspool_elf::ThreadStack;

#[test]
fn a_stack_can_be_read_from_sp_up_and_no_other_memory_can() {
    let (stack, local, boxed) = (ThreadStack::current().unwrap(), [7u64, 9], Box::new(7u64));
    let sp = black_box(&raw const local).expose_provenance() as u64;
    let elsewhere = (&raw const *boxed).expose_provenance() as u64;
    let read = |sp, address| {
        let mut word = [0; 8];
        // SAFETY: this thread's stack is in use from `local` up, and the box is on no stack.
        let is_read = unsafe { stack.in_place(sp) }.read(address, &mut word);
        is_read.then_some(u64::from_ne_bytes(word))
    };
    assert_eq!([read(sp, sp), read(sp, sp + 8)], [Some(7), Some(9)]);
    assert_eq!([read(sp, sp - 8), read(sp, sp + (1 << 30))], [None; 2]);
    assert_eq!(read(elsewhere, elsewhere), None);
}
