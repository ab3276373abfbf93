//! Beginning a sample's stack: the frames that the kernel recorded, and all that a walk will need.

use unspool::End;

use super::Session;
use super::tasks::Process;
use crate::Warning;
use crate::machine::{Machine, Values};
use crate::state::image::Image;
use crate::wire::attr::field;
use crate::wire::sample::{BRANCH_CALL_STACK, Fields, abi};
use crate::wire::sideband::Task;
use crate::wire::{Cursor, Endian, Mode, labels};

/// The binaries of a process that are asked for the architecture when the recording does not tell.
const MAX_WITNESSES: usize = 64;

impl Session {
    /// Fills `self.stack`, but for the walk. `user_chain` is the sample's deferred chain, if it has one.
    pub(super) fn begin_stack(
        &mut self,
        record: &[u8],
        mut fields: Fields,
        event: usize,
        user_chain: &[u64],
    ) {
        // The kernel gives -1 for the process of a thread that is being reaped.
        if fields.pid == -1 && fields.tid != -1 {
            fields.pid = self
                .tasks
                .thread(fields.tid)
                .map_or(-1, |thread| thread.pid);
        }
        let task = Task {
            pid: fields.pid,
            tid: fields.tid,
        };
        self.follow_generated(task, fields.time);
        let attr = &self.events.list[event].attr;
        let cursor = Cursor::new(record, self.events.endian);
        let stack = &mut self.stack;
        stack.frames.clear();
        stack.slept = 0;
        (stack.kernel_depth, stack.end, stack.end_address) = (0, End::NoUserStack, 0);
        (stack.registers, stack.snapshot, stack.is_before_exec) = (None, 0..0, false);

        stack.add_chain(cursor.words(fields.callchain.clone()), fields.mode);
        stack.add_chain(user_chain.iter().copied(), Mode::User);
        let (raw, endian) = (&record[fields.raw.clone()], self.events.endian);
        if let Some(end) = labels::read(raw, endian, &mut stack.frames, stack.kernel_depth) {
            (stack.end, stack.end_address) = end;
        } else if attr.branch_sample_type & BRANCH_CALL_STACK != 0 {
            stack.add_calls(cursor.words(fields.branches.clone()));
        }
        if !attr.has(field::CALLCHAIN) && fields.mode != Mode::User && stack.frames.is_empty() {
            stack.push_sampled(fields.ip, fields.mode);
        }
        // A recorded user chain is kept only where there is no stack to do better with. An event
        // that asks for the registers and for no bytes of stack has its stacks copied by other means.
        let wants_walk = attr.has(field::STACK_USER)
            && fields.abi != abi::NONE
            && !(attr.stack_size != 0 && fields.stack.is_empty() && stack.has_user_frames());
        if wants_walk {
            self.prepare_walk(
                Values {
                    record: cursor,
                    fields: &fields,
                    mask: attr.register_mask,
                },
                task,
            );
        } else {
            let process = self.tasks.enter(task).1;
            process.image.note_sample();
            let pc = stack.frames.get(stack.kernel_depth);
            stack.is_before_exec =
                pc.is_some_and(|pc| is_before_exec(process, fields.mode, pc.address()));
            if fields.mode == Mode::User && process.before_exec.is_some() {
                self.tasks.edit(task, |process| process.before_exec = None);
            }
        }
        if self.stack.frames.is_empty() && self.stack.registers.is_none() {
            self.stack.push_sampled(fields.ip, fields.mode);
        }
        self.stack.fields = fields;
    }

    /// Finds the registers and the image to walk with, or else says why the stack ends here.
    fn prepare_walk(&mut self, values: Values<'_>, task: Task) {
        let (fields, stack) = (values.fields, &mut self.stack);
        let (thread, process) = self.tasks.enter(task);
        stack.stack_id = (task.tid >= 0).then_some(thread.stack_id);
        process.image.note_sample();
        if self.machine.is_none() {
            self.machine = machine_of(&process.image, values);
        }
        let arch = self
            .machine
            .as_ref()
            .and_then(|machine| machine.arch(fields.abi));
        let arch = arch.filter(|_| self.events.endian == Endian::Little);
        stack.registers = arch.and_then(|arch| values.registers(arch));

        let Some(registers) = &stack.registers else {
            if !stack.has_user_frames() {
                let pc = self.machine.as_ref().and_then(|machine| machine.pc(values));
                stack.push_sampled(
                    pc.or(fields.ip.filter(|_| fields.mode == Mode::User)),
                    Mode::User,
                );
            }
            // With nothing mapped yet, as in the first exec, the architecture would not help.
            if self.machine.is_none() && process.image.code_mappings() == 0 {
                stack.end = End::Unmapped;
                return;
            }
            stack.end = if arch.is_some() {
                End::RegisterMissing
            } else {
                End::NoUnwindInfo
            };
            if arch.is_none() && self.arch_warning.is_none() {
                self.arch_warning = Some(match &self.machine {
                    None => Warning::UnknownArch,
                    Some(machine) if machine.arch(fields.abi).is_some() => {
                        Warning::UnsupportedArch {
                            name: "big-endian code".to_owned(),
                        }
                    }
                    Some(machine) => Warning::UnsupportedArch {
                        name: machine.unsupported_name(fields.abi),
                    },
                });
            }
            return;
        };

        let is_exec_over = fields.mode == Mode::User && process.before_exec.is_some();
        stack.is_before_exec = is_before_exec(process, fields.mode, registers.pc());
        if stack.is_before_exec {
            return;
        }
        stack.snapshot = fields.stack.clone();
        if is_exec_over || process.image.arch() != Some(registers.arch()) {
            self.tasks.edit(task, |process| {
                process.before_exec.take_if(|_| is_exec_over);
                process.image.set_arch(registers.arch(), &mut self.files);
            });
        }
    }
}

/// In an exec the user registers are still the old program's, and its stack is gone.
#[inline]
fn is_before_exec(process: &Process, mode: Mode, pc: u64) -> bool {
    let has_pc = |image: &Image| image.space().lookup(pc).is_some();
    mode != Mode::User
        && process.before_exec.as_ref().is_some_and(has_pc)
        && !(process.has_vdso && has_pc(&process.image))
}

/// A file at a recorded path may be this host's own, so the register mask has to agree with it.
fn machine_of(image: &Image, values: Values<'_>) -> Option<Machine> {
    let binaries = image
        .binaries(0..u64::MAX)
        .filter(|binary| binary.identity().path().starts_with(b"/"));
    let mut machines = binaries
        .take(MAX_WITNESSES)
        .filter_map(|binary| binary.file()?.arch())
        .map(Machine::of);
    machines.find(|machine| machine.fits(values.mask, values.fields.abi))
}
