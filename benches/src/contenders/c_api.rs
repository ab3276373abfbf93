//! unspool through its C interface. Its modules are loaded beforehand, so only warm and hot compare with Rust's.

use std::ptr;

use unspool::{Options, Snapshot};
use unspool_capi::{
    unspool_cursor, unspool_prefetch, unspool_registers, unspool_space, unspool_step,
    unspool_trace, unspool_unwind, unspool_unwinder, unspool_unwinder_free, unspool_unwinder_new,
};

use super::{Contender, MAX_DEPTH, Ours};
use crate::workload::{Sample, Workload};

pub struct CApi<'a> {
    workload: &'a Workload,
    spaces: Vec<unspool_space>,
    registers: Vec<unspool_registers>,
    unwinder: *mut unspool_unwinder,
    addresses: Vec<u64>,
    /// By `unspool_step`, as libunwind's users call `unw_step`.
    is_stepped: bool,
}

impl<'a> CApi<'a> {
    pub fn new(workload: &'a Workload, is_stepped: bool) -> Self {
        let mut ours = Ours::new(workload, Options::new());
        ours.pass(&workload.samples);
        Self {
            workload,
            spaces: ours.spaces.iter().cloned().map(Into::into).collect(),
            registers: workload
                .samples
                .iter()
                .map(|sample| (&sample.registers).into())
                .collect(),
            unwinder: ptr::null_mut(),
            addresses: vec![0; MAX_DEPTH],
            is_stepped,
        }
    }

    fn step(&mut self, sample: &Sample) -> usize {
        let (space, snapshot) = (&self.spaces[sample.space], self.workload.snapshot(sample));
        let (sp, stack) = (snapshot.address(), snapshot.bytes());
        let mut cursor = unspool_cursor {
            size: size_of::<unspool_cursor>(),
            registers: self.registers[sample.index],
            address: sample.registers.pc(),
            ..Default::default()
        };
        let mut count = 0;
        while cursor.end == 0 && count < MAX_DEPTH {
            (self.addresses[count], count) = (cursor.address, count + 1);
            let (bytes, size) = (stack.as_ptr().cast(), stack.len());
            // SAFETY: every pointer is to a live value of the size given.
            unsafe { unspool_step(self.unwinder, space, &mut cursor, sp, bytes, size) };
        }
        count
    }

    fn free(&mut self) {
        // SAFETY: it is null or came from `unspool_unwinder_new`, and is not kept.
        unsafe { unspool_unwinder_free(std::mem::replace(&mut self.unwinder, ptr::null_mut())) };
    }
}

impl Contender for CApi<'_> {
    fn forget(&mut self) {
        self.free();
        // SAFETY: null stands for the default options.
        unsafe { unspool_unwinder_new(ptr::null(), &mut self.unwinder) };
    }

    #[inline]
    fn unwind(&mut self, sample: &Sample) -> usize {
        if self.is_stepped {
            return self.step(sample);
        }
        // Rust's registers lie in the samples, which the loop has read ahead. These lie apart.
        if let Some(next) = self.registers.get(sample.index + 1) {
            // SAFETY: the storage is 80 initialised words.
            let words = unsafe { &*ptr::from_ref(next).cast::<[u64; 16]>() };
            std::hint::black_box([words[0], words[8], words[15]]);
        }
        let mut trace = unspool_trace::default();
        (trace.size, trace.capacity, trace.addresses) =
            (size_of_val(&trace), MAX_DEPTH, self.addresses.as_mut_ptr());
        let (space, registers) = (&self.spaces[sample.space], &self.registers[sample.index]);
        let (sp, stack) = (
            sample.registers.sp(),
            self.workload.snapshot(sample).bytes(),
        );
        // SAFETY: every pointer is to a live value of the size given.
        unsafe {
            unspool_unwind(
                self.unwinder,
                space,
                registers,
                sp,
                stack.as_ptr().cast(),
                stack.len(),
                &mut trace,
            )
        };
        trace.count
    }

    #[inline]
    fn prefetch(&mut self, snapshot: Snapshot) {
        let stack = snapshot.bytes();
        // SAFETY: the unwinder is live, and so are that many bytes.
        unsafe {
            unspool_prefetch(
                self.unwinder,
                snapshot.address(),
                stack.as_ptr().cast(),
                stack.len(),
            )
        };
    }

    fn addresses(&mut self, sample: &Sample) -> Vec<u64> {
        let count = self.unwind(sample);
        self.addresses[..count].to_vec()
    }
}

impl Drop for CApi<'_> {
    fn drop(&mut self) {
        self.free();
    }
}
