//! A process as its caller's accessors show it.

use std::cell::Cell;
use std::ffi::c_int;

use unspool::{GeneratedCode, Memory, Registers};

use crate::abi::{ARCH, Accessors, Arg, ENOINFO, FORMAT_TABLE, Handle, PC, ProcInfo, SP};
use crate::image::Placed;

/// What every address space begins with.
#[repr(C)]
pub struct Front {
    pub accessors: Accessors,
    /// Room for the accessors of later versions, which `unw_get_accessors` lets a program set. They are not called.
    pub later: [usize; 8],
    /// What was learnt of the process under another number is out of date.
    pub generation: std::sync::atomic::AtomicU64,
}

/// What `_UPT_find_proc_info` knows of an address beyond its FDE, since it has the process's mappings.
pub enum Mapped {
    Module(Placed),
    Registered(GeneratedCode),
    Nothing,
}

thread_local! {
    /// It comes this way since a program may wrap that accessor in one of its own.
    pub static MAPPED: Cell<Option<Mapped>> = const { Cell::new(None) };
}

/// An address space, and the argument for its accessors.
#[derive(Clone, Copy)]
pub struct Target {
    pub space: Handle,
    pub arg: Arg,
}

impl Target {
    /// # Safety
    ///
    /// For as long as this is used, the address space lives and its accessors accept the argument.
    pub unsafe fn new(space: Handle, arg: Arg) -> Self {
        Self { space, arg }
    }

    pub fn accessors(&self) -> Accessors {
        // SAFETY: the promise made to `new`.
        unsafe { (*self.space.cast::<Front>()).accessors }
    }

    /// The registers of the thread. The error is the accessor's for the pc or sp.
    pub fn registers(&self) -> Result<Registers, c_int> {
        let read = |number| {
            let (access, mut value) = (self.accessors().access_reg.ok_or(crate::abi::EBADREG)?, 0);
            // SAFETY: the promise made to `new`.
            match unsafe { access(self.space, number, &mut value, 0, self.arg) } {
                0.. => Ok(value),
                error => Err(error),
            }
        };
        let mut registers = Registers::new(ARCH, read(PC)?, read(SP)?);
        for number in (0..PC).filter(|&number| number != SP) {
            _ = read(number).map(|value| registers.set(number as u16, value));
        }
        Ok(registers)
    }

    /// Calls `find_proc_info`. Only with `needs_cfi` does the result say where its FDE is.
    pub fn proc_info(&self, address: u64, needs_cfi: bool) -> Result<ProcInfo, c_int> {
        // The accessor may write the unused field too.
        let (accessors, mut info) = (self.accessors(), [ProcInfo::default(); 2]);
        let find = accessors.find_proc_info.ok_or(ENOINFO)?;
        // SAFETY: the promise made to `new`.
        let status = unsafe {
            find(
                self.space,
                address,
                info.as_mut_ptr(),
                needs_cfi.into(),
                self.arg,
            )
        };
        let found = info[0];
        if status >= 0
            && needs_cfi
            && found.format != FORMAT_TABLE
            && let Some(put) = accessors.put_unwind_info
        {
            // SAFETY: as above.
            unsafe { put(self.space, info.as_mut_ptr(), self.arg) };
        }
        if status < 0 { Err(status) } else { Ok(found) }
    }
}

impl Memory for Target {
    /// `access_mem` reads aligned words. perf's gives 1 for a failure.
    fn read(&self, mut address: u64, mut buffer: &mut [u8]) -> bool {
        let Some(access) = self.accessors().access_mem else {
            return false;
        };
        while !buffer.is_empty() {
            let (skipped, mut word) = (address as usize % 8, 0);
            // SAFETY: the promise made to `new`.
            if unsafe { access(self.space, address & !7, &mut word, 0, self.arg) } != 0 {
                return false;
            }
            let (now, rest) = buffer.split_at_mut(buffer.len().min(8 - skipped));
            now.copy_from_slice(&word.to_le_bytes()[skipped..][..now.len()]);
            (address, buffer) = (address.wrapping_add(now.len() as u64), rest);
        }
        true
    }
}
