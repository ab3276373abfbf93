//! Steps one program and keeps its true call stack.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::maps::Maps;
use super::stub::{Stop, Stub};
use super::target::{Cpu, Syscall, THUMB};
use super::{Plan, Target};
use crate::{Event, Run, Sample};

/// The most stack that a sample holds.
const SNAPSHOT: u64 = 60_000;
/// What a sample holds past the outermost frame.
const MARGIN: u64 = 64;
/// How many samples before a non-local exit have a debatable true stack.
const DEBATABLE: usize = 24;
/// A jump this short is taken to stay inside its function.
const LOCAL_BRANCH: u64 = 128;
/// A program that runs for longer is taken to hang.
const MAX_STEPS: usize = 3_000_000;

#[derive(Clone, Copy, PartialEq)]
enum Entered {
    Call,
    /// RISC-V's `jal t0`, whose callee changes sp on behalf of its caller.
    Millicode,
    Signal,
}

struct Caller {
    address: u64,
    sp: u64,
    entered: Entered,
    /// How many events came before.
    since: usize,
}

pub struct Stepper<'a> {
    plan: &'a Plan,
    stub: Stub,
    cpu: Cpu,
    maps: Maps,
    callers: Vec<Caller>,
    /// Signal handlers, by Linux's signal number.
    handlers: HashMap<u64, u64>,
    seen: HashSet<(Option<usize>, u64)>,
    events: Vec<Event>,
}

impl<'a> Stepper<'a> {
    pub fn run(plan: &'a Plan, program: &Path) -> Result<Run> {
        let mut stub = Stub::start(plan.target, program, &plan.arguments)?;
        let cpu = Cpu {
            target: plan.target,
            bytes: stub.registers()?,
        };
        let mut stepper = Self {
            plan,
            stub,
            cpu,
            maps: Maps::default(),
            callers: Vec::new(),
            handlers: HashMap::new(),
            seen: HashSet::new(),
            events: Vec::new(),
        };
        if !plan.loader {
            stepper.skip_loader()?;
        }
        stepper.refresh_maps()?;
        for _ in 0..MAX_STEPS {
            stepper.sample();
            if let Some(status) = stepper.advance()? {
                ensure!(status == 0, "the program exited with {status}");
                let events = stepper.events;
                return Ok(Run { events });
            }
        }
        bail!("the program did not end in {MAX_STEPS} steps")
    }

    fn refresh_maps(&mut self) -> Result<()> {
        let target = self.plan.target;
        self.maps.refresh(target, &self.stub, &mut self.events)
    }

    /// Runs to the program's own entry point, where the true stack is empty again.
    fn skip_loader(&mut self) -> Result<()> {
        let size = self.plan.target.word();
        let addresses = (self.cpu.sp()..).step_by(size);
        let mut words = addresses.map(|address| self.stub.number(address, size));
        // The arguments and the environment each end with a zero. The auxiliary vector follows.
        words.find(|&word| word == 0);
        words.find(|&word| word == 0);
        let entry = std::iter::from_fn(|| words.next().zip(words.next()))
            .take_while(|&(key, _)| key != libc::AT_NULL)
            .find(|&(key, _)| key == libc::AT_ENTRY);
        let entry = entry.context("no AT_ENTRY")?.1 & !THUMB;
        if entry != self.cpu.pc() {
            let stop = self.stub.run_to(&[entry], None)?;
            ensure!(stop == Stop::Trap, "the loader failed: {stop:?}");
            self.cpu.bytes = self.stub.registers()?;
        }
        Ok(())
    }

    /// Takes a sample if this is the instruction's first visit.
    fn sample(&mut self) {
        let (pc, sp) = (self.cpu.pc(), self.cpu.sp());
        self.maps.touch(pc, &mut self.events);
        if self.has_left_its_frame() || !self.seen.insert(self.maps.place(pc)) {
            return;
        }
        let outermost = self.callers.first().map_or(sp, |caller| caller.sp);
        let wanted = outermost.wrapping_sub(sp).saturating_add(MARGIN);
        let stack = self.stub.read(sp, wanted.min(SNAPSHOT) as usize);
        let held = sp..=sp + stack.len() as u64;
        self.events.push(Event::Sample(Sample {
            process: 1,
            thread: 1,
            arch: self.plan.target.name().to_owned(),
            pc,
            sp,
            registers: self.cpu.sampled(),
            whole: self.callers.iter().all(|caller| held.contains(&caller.sp)),
            callers: self.callers.iter().rev().map(|c| c.address).collect(),
            stack,
        }));
    }

    /// Whether sp is above the innermost caller's, as in the last instructions of a `longjmp`.
    fn has_left_its_frame(&self) -> bool {
        let innermost = self.callers.last();
        innermost.is_some_and(|caller| caller.entered == Entered::Call && caller.sp < self.cpu.sp())
    }

    fn push(&mut self, address: u64, sp: u64, entered: Entered) {
        self.callers.push(Caller {
            address,
            sp,
            entered,
            since: self.events.len(),
        });
    }

    /// Runs one instruction. Gives the exit status if that ended the program.
    fn advance(&mut self) -> Result<Option<u8>> {
        let before = self.cpu.clone();
        let code = self.stub.number(before.pc(), 4) as u32;
        let next = before.pc() + before.length(code);
        let syscall = before.syscall(code);
        let exclusive = before.exclusive_exits(code, &self.stub);
        let stop = match (syscall, &exclusive) {
            (Some(syscall), _) => self.system_call(syscall, next)?,
            (_, Some(exits)) => self.stub.run_to(exits, None)?,
            _ => self.stub.step()?,
        };
        if let Stop::Exited(status) = stop {
            return Ok(Some(status));
        }
        self.cpu.bytes = self.stub.registers()?;
        if syscall.is_some() {
            self.refresh_maps()?;
        } else if stop == Stop::Trap && exclusive.is_none() {
            self.follow(&before, next);
        }
        if let Stop::Signal(signal) = stop {
            self.deliver(signal)?;
        }
        Ok(None)
    }

    /// Updates the true stack for the instruction that has just run.
    fn follow(&mut self, before: &Cpu, next: u64) {
        let (pc, sp) = (self.cpu.pc(), self.cpu.sp());
        let returned = self.callers.last().is_some_and(|caller| {
            // Code that LLVM has outlined may move its caller's sp, as millicode does.
            let outlined = before.link() == pc && pc.abs_diff(next) > LOCAL_BRANCH;
            caller.address == pc
                && (caller.sp == sp || outlined || caller.entered == Entered::Millicode)
        });
        if returned && (pc != next || before.link() == pc) {
            self.callers.pop();
        } else if pc == next {
        } else if self.cpu.link() == next {
            self.push(next, sp, Entered::Call);
        } else if self.plan.target == Target::Riscv64 && self.cpu.get(5) == next {
            self.push(next, sp, Entered::Millicode);
        } else if self.has_left_its_frame() && pc.abs_diff(next) > LOCAL_BRANCH {
            let since = self.callers.last().map_or(0, |caller| caller.since);
            let since = since.max(self.events.len().saturating_sub(DEBATABLE));
            let debatable = self.events.split_off(since).into_iter();
            let kept = debatable.filter(|event| !matches!(event, Event::Sample(_)));
            self.events.extend(kept);
            self.callers.retain(|caller| caller.sp > sp);
        }
    }

    /// QEMU's step over a system call runs the next instruction too, so this uses a breakpoint.
    fn system_call(&mut self, syscall: Syscall, mut next: u64) -> Result<Stop> {
        let target = self.plan.target;
        match syscall {
            Syscall::Sigaction if self.cpu.argument(1) != 0 => {
                let handler = self.stub.number(self.cpu.argument(1), target.word());
                self.handlers.insert(self.cpu.argument(0), handler & !THUMB);
            }
            Syscall::Sigreturn => {
                let interrupted = self.callers.pop().context("sigreturn without a signal")?;
                next = interrupted.address;
            }
            // The stub cannot step two threads. The one that there is becomes the child, whose start is
            // what an unwinder finds hard.
            Syscall::Clone if self.cpu.argument(0) & libc::CLONE_THREAD as u64 != 0 => {
                self.cpu.become_child(next);
                self.stub.set_registers(&self.cpu.bytes)?;
                self.callers.clear();
                return Ok(Stop::Trap);
            }
            _ => {}
        }
        self.stub.run_to(&[next], None)
    }

    /// Delivers a signal, and stops before its handler's first instruction.
    fn deliver(&mut self, signal: u8) -> Result<()> {
        let number = match signal {
            30 => libc::SIGUSR1,
            31 => libc::SIGUSR2,
            20 => libc::SIGCHLD,
            _ => signal.into(),
        };
        let handler = match self.handlers.get(&(number as u64)) {
            Some(&handler) => handler,
            // Resuming without the signal discards it.
            None if number == libc::SIGCHLD => return Ok(()),
            None => bail!("signal {number} at {:#x}", self.cpu.pc()),
        };
        self.push(self.cpu.pc(), self.cpu.sp(), Entered::Signal);
        let stop = self.stub.run_to(&[handler], Some(signal))?;
        ensure!(stop == Stop::Trap, "the handler did not run: {stop:?}");
        self.cpu.bytes = self.stub.registers()?;
        self.maps.touch(self.cpu.link(), &mut self.events);
        self.push(self.cpu.link(), self.cpu.sp(), Entered::Call);
        Ok(())
    }
}
