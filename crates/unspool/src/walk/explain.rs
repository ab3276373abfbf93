//! A log of each rule that a walk tries, for explaining a stack.

use alloc::string::{String, ToString};
use alloc::vec::Vec;
use core::cell::RefCell;

use crate::lookup::Equations;
use crate::module::Place;
use crate::rule::Rule;
use crate::{Arch, Frame, Memory, Method};

/// Watches the plain walk.
pub(crate) trait Observer {
    /// The search for this frame's caller begins.
    fn begin(&mut self, frame: Frame);
    /// A rule has been applied, which may yet be refused.
    fn tried(&mut self, place: Place<'_>, method: Method, rule: &Rule);
    /// The last rule was refused.
    fn refused(&mut self, why: &'static str);
}

/// One rule that a walk applied to one frame. When a frame has several steps, all but the last
/// were [refused](Self::refusal).
#[derive(Clone, Debug)]
pub struct Step {
    frame: Frame,
    module_address: Option<u64>,
    method: Method,
    rule: String,
    reads: Vec<(u64, Option<u64>)>,
    refusal: Option<&'static str>,
}

impl Step {
    /// The frame whose caller was sought.
    pub fn frame(&self) -> Frame {
        self.frame
    }

    /// The frame's address in its module. `None` in generated code.
    pub fn module_address(&self) -> Option<u64> {
        self.module_address
    }

    /// Where the rule came from.
    pub fn method(&self) -> Method {
        self.method
    }

    /// The rule as equations, such as `cfa=rsp+16 ra=[cfa-8] rbp=[cfa-16]`, for people to read.
    pub fn rule(&self) -> &str {
        &self.rule
    }

    /// Why the rule gave no caller, for people to read. `None` if it gave one.
    pub fn refusal(&self) -> Option<&str> {
        self.refusal
    }

    /// Each address that the rule read, with the value there if it could be read.
    pub fn reads(&self) -> &[(u64, Option<u64>)] {
        &self.reads
    }
}

/// Memory that notes what is read from it.
pub(crate) struct Watched<'a> {
    memory: &'a dyn Memory,
    reads: RefCell<Vec<(u64, Option<u64>)>>,
}

impl<'a> Watched<'a> {
    pub fn new(memory: &'a dyn Memory) -> Self {
        Self {
            memory,
            reads: RefCell::default(),
        }
    }
}

impl Memory for Watched<'_> {
    fn read(&self, address: u64, buffer: &mut [u8]) -> bool {
        let read = self.memory.read(address, buffer);
        let value = buffer
            .iter()
            .rfold(0, |value, &byte| value << 8 | u64::from(byte));
        self.reads
            .borrow_mut()
            .push((address, read.then_some(value)));
        read
    }
}

/// Collects the steps.
pub(crate) struct Log<'a> {
    pub arch: Arch,
    pub memory: &'a Watched<'a>,
    pub frame: Option<Frame>,
    pub steps: Vec<Step>,
}

impl Observer for Log<'_> {
    fn begin(&mut self, frame: Frame) {
        self.frame = Some(frame);
    }

    fn tried(&mut self, place: Place<'_>, method: Method, rule: &Rule) {
        let module_address = place.site().map(|site| site.stripped());
        let rule = Equations {
            arch: self.arch,
            place,
            rule,
        }
        .to_string();
        let reads = self.memory.reads.take();
        self.steps.extend(self.frame.map(|frame| Step {
            frame,
            module_address,
            method,
            rule,
            reads,
            refusal: None,
        }));
    }

    fn refused(&mut self, why: &'static str) {
        if let Some(step) = self.steps.last_mut() {
            step.refusal = Some(why);
        }
    }
}
