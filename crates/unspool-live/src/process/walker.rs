//! Walking the copies of one program's threads, with the frames and names of its JVM or its Python.

use unspool::{AddressSpace, GeneratedCode, Unwinder};
use unspool_elf::Binaries;

use super::code;
use super::copy::{Copied, Plan};
use super::pending::Walked;
use super::procfs::Maps;
use crate::python::Interpreters;
use crate::remote::hotspot::{Jvm, Library};

pub(super) struct Walker<'a> {
    binaries: &'a Binaries,
    unwinder: &'a mut Unwinder,
    jvm: Option<Jvm>,
    pub interpreters: Interpreters,
}

impl<'a> Walker<'a> {
    /// Also gives the plan for each thread's first copy.
    pub fn new(maps: &Maps, binaries: &'a Binaries, unwinder: &'a mut Unwinder) -> (Self, Plan) {
        let space = maps.address_space(maps, binaries).0;
        let mut interpreters = Interpreters::default();
        let python = interpreters.find(None, &space, binaries, maps.tid);
        let library = Library::find(&space, binaries);
        let jvm = library.and_then(|library| Jvm::read(&library, maps.tid));
        let walker = Self {
            binaries,
            unwinder,
            jvm,
            interpreters,
        };
        (walker, Plan::with_python(python))
    }

    /// Adds the generated code that it meets to `space`. `tid` is any thread that lives.
    pub fn walk(
        &mut self,
        copy: &mut Copied,
        plan: &mut Plan,
        space: &mut AddressSpace,
        tid: u32,
    ) -> Walked {
        let Self {
            binaries,
            unwinder,
            jvm,
            interpreters,
        } = self;
        let mut trace = code::unwind(unwinder, space, copy, tid, binaries, jvm.as_mut());
        let is_out_of_step = copy.is_out_of_step(trace.as_trace(), space);
        let mut lacks_names = jvm.as_ref().is_some_and(Jvm::lacks_names);
        for (address, piece) in jvm.iter_mut().flat_map(Jvm::take_names) {
            space.add_code(piece.unwrap_or_else(|| GeneratedCode::new(address..address + 1)));
        }
        if let Some(python) = interpreters.find(Some(trace.frames()), space, binaries, tid) {
            if plan.switch_python(&python) {
                copy.calls = Default::default();
            }
            if python.add_frames(&copy.calls, &mut trace, unwinder.max_depth(), space) {
                lacks_names |= !std::mem::replace(&mut plan.lacked_python, true);
            }
        }
        Walked {
            trace,
            is_out_of_step,
            lacks_names,
        }
    }
}
