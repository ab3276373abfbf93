//! Single-steps x86-64 and x86 programs with `ptrace`, through threads, forks, execs and signals.

mod calls;
mod maps;
mod tracee;

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::run::{Event, Run, Sample};
use calls::{CallStack, Instruction};
use maps::Maps;
use tracee::{Cpu, OneCpu, Stop, Tracee};

/// Bytes kept past the outermost return address, so that the root's own frame is in the snapshot.
const ROOT_FRAME_BYTES: u64 = 512;

/// How many instructions before a `longjmp` or a throw lands its stack is neither the old one nor the new one.
const LANDING_STEPS: u64 = 24;

/// What to step and when to sample.
#[derive(Clone, Copy, Debug)]
pub struct Stepper {
    /// Step through the dynamic loader's start-up too, which is the same in every program and takes the longest.
    pub through_loader: bool,
    /// Sample once in this many instructions. Without it, each instruction is sampled once under each call chain.
    pub period: Option<u64>,
    /// The most bytes of stack in a sample.
    pub snapshot_size: usize,
    /// Kill the program after this many instructions.
    pub max_steps: u64,
    /// Also sample while a return address is overwritten. Such a stack may be cut anywhere.
    pub while_overwritten: bool,
}

impl Default for Stepper {
    fn default() -> Self {
        Self {
            through_loader: false,
            period: None,
            snapshot_size: 65528,
            max_steps: u64::MAX,
            while_overwritten: false,
        }
    }
}

impl Stepper {
    /// Steps `command` and all its children to their end. The program must exit with 0.
    pub fn run(&self, command: &mut Command) -> Result<Run> {
        let _pinned = OneCpu::pin();
        let first = Tracee::spawn(command)?;
        let mut session = Session {
            options: *self,
            ..Session::default()
        };
        session.start_program(first)?;
        let stepped = session.step_all(first);
        session.threads.keys().for_each(|thread| thread.kill());
        while Tracee::wait_any().is_some() {}
        stepped?;
        let mut events: Vec<Event> = session.events.into_iter().flatten().collect();
        session.maps.forget_changed_files(&mut events);
        Ok(Run { events })
    }
}

#[derive(Default)]
struct Thread {
    process: u32,
    calls: CallStack,
    /// The state before the instruction that is being stepped.
    before: Option<(Cpu, Instruction)>,
    delivering_signal: bool,
    steps: u64,
    /// The step and the event index of each of this thread's samples.
    samples: Vec<(u64, usize)>,
}

#[derive(Default)]
struct Session {
    options: Stepper,
    threads: HashMap<Tracee, Thread>,
    /// New threads that stopped before their parent told of them.
    early: HashSet<Tracee>,
    maps: Maps,
    /// A sample that turned out to have no certain answer becomes `None`.
    events: Vec<Option<Event>>,
    visited: HashSet<u64>,
    steps: u64,
}

impl Session {
    fn step_all(&mut self, first: Tracee) -> Result<()> {
        self.observe(first)?;
        first.step(0);
        while self.steps < self.options.max_steps
            && let Some((tracee, stop)) = Tracee::wait_any()
        {
            let mut signal = 0;
            match stop {
                Stop::Gone { status } => {
                    ensure!(
                        tracee != first || status == 0,
                        "the program ended with wait status {status:#x}"
                    );
                    self.threads.remove(&tracee);
                    continue;
                }
                _ if !self.threads.contains_key(&tracee) => {
                    self.early.insert(tracee);
                    continue;
                }
                Stop::Stepped => self.observe(tracee)?,
                Stop::Exec => self.start_program(tracee)?,
                Stop::Spawned { child, is_thread } => self.start_child(tracee, child, is_thread),
                Stop::Signal(number) => {
                    signal = number;
                    if let (Some(thread), Some(cpu)) = (self.threads.get_mut(&tracee), tracee.cpu())
                    {
                        thread.before = Some((cpu, tracee.instruction(&cpu)));
                        thread.delivering_signal = true;
                    }
                }
            }
            tracee.step(signal);
        }
        Ok(())
    }

    fn start_program(&mut self, tracee: Tracee) -> Result<()> {
        let process = tracee.id();
        self.threads.insert(
            tracee,
            Thread {
                process,
                ..Thread::default()
            },
        );
        if !self.options.through_loader {
            tracee.run_to_entry_point()?;
        }
        self.events.push(Some(Event::Exec { process }));
        self.maps.exec(process);
        self.events
            .extend(self.maps.refresh(process, tracee).into_iter().map(Some));
        Ok(())
    }

    fn start_child(&mut self, parent: Tracee, child: Tracee, is_thread: bool) {
        if !self.early.remove(&child) {
            child.wait();
        }
        let origin = &self.threads[&parent];
        let mut thread = Thread {
            process: origin.process,
            ..Thread::default()
        };
        if !is_thread {
            thread.process = child.id();
            self.maps.fork(origin.process, thread.process);
            self.events.push(Some(Event::Fork {
                parent: origin.process,
                child: thread.process,
            }));
        }
        if child.cpu().map(|cpu| cpu.sp()) == origin.before.map(|(cpu, _)| cpu.sp()) {
            thread.calls = origin.calls.clone();
        }
        self.threads.insert(child, thread);
        child.step(0);
    }

    /// Brings the true stack up to date with the instruction that just ran, and takes a sample if one is due.
    fn observe(&mut self, tracee: Tracee) -> Result<()> {
        let (Some(thread), Some(cpu)) = (self.threads.get_mut(&tracee), tracee.cpu()) else {
            return Ok(());
        };
        self.steps += 1;
        thread.steps += 1;
        let signalled = std::mem::take(&mut thread.delivering_signal);
        if let Some((before, instruction)) = thread.before.replace((cpu, tracee.instruction(&cpu)))
        {
            let top = || tracee.word(cpu.sp(), cpu.word_size());
            if signalled && cpu.sp().abs_diff(before.sp()) > calls::RED_ZONE {
                thread
                    .calls
                    .enter_handler(&before, &cpu, top(), thread.steps);
            } else if let Some(left_since) =
                thread
                    .calls
                    .follow(instruction, &before, &cpu, top, thread.steps)
            {
                let from = left_since.max(thread.steps.saturating_sub(LANDING_STEPS));
                for &(_, index) in thread
                    .samples
                    .iter()
                    .rev()
                    .take_while(|&&(step, _)| step >= from)
                {
                    self.events[index] = None;
                }
            }
            if instruction == Instruction::SystemCall {
                self.events.extend(
                    self.maps
                        .refresh(thread.process, tracee)
                        .into_iter()
                        .map(Some),
                );
            }
        }
        let due = match self.options.period {
            Some(period) => self.steps.is_multiple_of(period),
            None => {
                let mut hasher = DefaultHasher::new();
                (
                    cpu.pc(),
                    self.maps.inode_at(thread.process, cpu.pc()),
                    thread.calls.fingerprint(),
                )
                    .hash(&mut hasher);
                self.visited.insert(hasher.finish())
            }
        };
        if due && let Some(sample) = sample(tracee, thread, &cpu, &self.maps, self.options) {
            thread.samples.push((thread.steps, self.events.len()));
            self.events.push(Some(Event::Sample(sample)));
        }
        Ok(())
    }
}

fn sample(
    tracee: Tracee,
    thread: &Thread,
    cpu: &Cpu,
    maps: &Maps,
    options: Stepper,
) -> Option<Sample> {
    let needed = thread
        .calls
        .outermost_slot()
        .unwrap_or(cpu.sp())
        .wrapping_sub(cpu.sp());
    let size = needed
        .saturating_add(ROOT_FRAME_BYTES)
        .min(options.snapshot_size as u64);
    let stack = tracee.read(cpu.sp(), size as usize);
    let held = thread
        .calls
        .held_by(cpu, &stack)
        .or(options.while_overwritten.then_some(false))?;
    Some(Sample {
        process: thread.process,
        thread: tracee.id(),
        arch: cpu.arch().name().to_owned(),
        pc: cpu.pc(),
        sp: cpu.sp(),
        registers: cpu.dwarf_registers(),
        stack,
        callers: thread.calls.addresses().collect(),
        // A sample holds no code, so nothing describes the first instructions of generated code.
        whole: held && !maps.is_generated(thread.process, cpu.pc()),
    })
}
