//! The stacks of the threads that sleep when a recording begins. They may never run again, so no event
//! would sample them, and the recorder stops no thread.
//!
//! Copying is quick and walking may open binaries, so the two are apart.

use std::io;
use std::sync::Arc;

use unspool::{AddressSpace, End, OwnedTrace, Registers, Unwinder};
use unspool_elf::Binaries;

use super::copy::{Copied, Plan};
use super::procfs::{self, Maps};
use super::{asleep, code};
use crate::python::{Calls, Python};
use crate::remote::hotspot::Jvm;

/// How often more is copied of a stack that is deeper than its copy.
const MAX_EXTENSIONS: usize = 4;

pub(crate) struct Sleeper {
    pub pid: u32,
    pub tid: u32,
    copy: Copied,
    maps: Maps,
    /// How often it had gone to sleep.
    sleeps: Option<String>,
}

fn sleeps_of(tid: u32) -> Option<String> {
    procfs::status(tid, "voluntary_ctxt_switches")
}

/// Whether a thread is asleep, and its count of context switches is still this one.
#[cfg(feature = "python")]
pub(crate) fn sleeps_since(tid: u32, switches: u64) -> bool {
    // In this order, as one that has woken and sleeps again has switched.
    let call = std::fs::read(format!("/proc/{tid}/syscall"));
    let counts = procfs::statuses(
        tid,
        ["voluntary_ctxt_switches", "nonvoluntary_ctxt_switches"],
    );
    let count = counts.and_then(|counts| counts.iter().map(|it| it.parse::<u64>().ok()).sum());
    call.is_ok_and(|call| !call.starts_with(b"running")) && count == Some(switches)
}

impl Sleeper {
    /// Copies those of a process's threads that sleep. It takes the right to trace the process.
    /// `registers_of` may know more than their pc and sp. Thousands take a second, so `meanwhile` is called
    /// after each.
    pub fn copy_all(
        pid: u32,
        tids: &[u32],
        registers_of: impl Fn(u32) -> Option<Registers>,
        mut meanwhile: impl FnMut(),
    ) -> io::Result<Vec<Self>> {
        let maps = Maps::read(pid, tids)?;
        // Yama lets a process's mappings be read, and not this.
        std::fs::read(format!("/proc/{}/syscall", maps.tid))?;
        let copy = |&tid: &u32| {
            let (sleeps, registers) = (sleeps_of(tid), registers_of(tid));
            let mut copy = asleep::copy(tid, &Plan::default(), &maps)?;
            let place = |registers: &Registers| (registers.arch(), registers.sp());
            if let Some(registers) = registers
                && place(&registers) == place(&copy.registers)
                && sleeps_of(tid) == sleeps
            {
                copy.registers = registers;
            }
            Some(Self {
                pid,
                tid,
                sleeps,
                copy,
                maps: maps.clone(),
            })
        };
        Ok(tids
            .iter()
            .filter_map(copy)
            .inspect(|_| meanwhile())
            .collect())
    }

    pub fn pc(&self) -> u64 {
        self.copy.registers.pc()
    }

    pub fn unwind(
        mut self,
        unwinder: &mut Unwinder,
        space: &AddressSpace,
        binaries: &Binaries,
        mut jvm: Option<&mut Jvm>,
        python: Option<Arc<Python>>,
    ) -> (OwnedTrace, Calls) {
        let has_python = python.is_some();
        let (mut space, mut plan) = (space.clone(), Plan::with_python(python));
        // A JVM's names are proven only for a copy that was made since it has been watched. Python's
        // frames are read with a copy.
        if jvm.is_some() || has_python {
            self.copy_again(&plan);
        }
        let tid = self.tid;
        let mut walk = |copy: &Copied| {
            code::unwind(
                unwinder,
                &mut space,
                copy,
                tid,
                binaries,
                jvm.as_deref_mut(),
            )
        };
        let mut trace = walk(&self.copy);
        for _ in 0..MAX_EXTENSIONS {
            if matches!(trace.end(), End::Root | End::DepthLimit)
                || !plan.extend(&self.copy, &self.maps)
                || !self.copy_again(&plan)
            {
                break;
            }
            trace = walk(&self.copy);
        }
        (trace, self.copy.calls)
    }

    /// Says whether it is still in the same sleep.
    fn copy_again(&mut self, plan: &Plan) -> bool {
        let copy = asleep::copy(self.tid, plan, &self.maps);
        let copy = copy.filter(|_| sleeps_of(self.tid) == self.sleeps);
        let registers = self.copy.registers.clone();
        let copy = copy.map(|mut copy| {
            copy.registers = registers;
            self.copy = copy;
        });
        copy.is_some()
    }
}
