//! The one function that decides the rule at an address.
//!
//! Its answer depends on nothing but the module, the address and the options. The plain walk applies it,
//! and the fast loop packs and caches it.

mod answer;
mod by_code;
mod by_tables;
mod call_check;
mod cross_check;
mod equations;
mod return_site;
mod sweep;

pub(crate) use answer::{Answer, Evidence, Outcome};
pub(crate) use cross_check::{CrossCheck, Fit};
pub(crate) use equations::Equations;
pub(crate) use return_site::ReturnSite;

use crate::module::{Place, Wanted};
use crate::quirks::{self, Question};
use crate::rule::{Columns, End};
use crate::sources::{Scratch, code};
use crate::support::storage::Storage;
use crate::{Arch, Options};

/// The options that affect a lookup, and its scratch memory.
pub(crate) struct Lookup {
    scratch: Scratch,
    worklist: code::Worklist,
    ghc: quirks::ghc::Detector,
    frame_pointers: bool,
}

impl Lookup {
    pub fn new(options: &Options) -> Self {
        Self::new_in(options, &mut Storage::Heap)
    }

    pub fn new_in(options: &Options, storage: &mut Storage) -> Self {
        Self::with(Scratch::new_in(options, storage), options, storage)
    }

    fn with(mut scratch: Scratch, options: &Options, storage: &mut Storage) -> Self {
        scratch
            .code
            .iter_mut()
            .for_each(|code| code.set_quirk(quirks::at_transfer));
        let frame_pointers = options.frame_pointers;
        let worklist = code::Worklist::new(
            storage,
            scratch.code.as_ref().map_or(0, |_| call_check::MAX_JUMPS),
        );
        Self {
            scratch,
            worklist,
            ghc: Default::default(),
            frame_pointers,
        }
    }

    /// The first answer for a place that rests on `from` or on weaker evidence.
    #[inline(never)]
    pub fn at<'a, R: Columns>(
        &mut self,
        arch: Arch,
        place: Place<'a>,
        from: Evidence,
    ) -> Result<Answer<R>, Wanted<'a>> {
        let question = || Question::without_code(arch).filter(|_| from == Evidence::Thread);
        let site = match (place, question()) {
            (Place::Module(site), _) => site,
            (Place::Unmapped, _) if from == Evidence::Thread => {
                return Ok(Answer::new(
                    Evidence::Thread,
                    Outcome::Ask(Question::WildCall),
                ));
            }
            (Place::Unmapped, _) => return Ok(Answer::of(Evidence::Nothing, Err(End::Unmapped))),
            (_, Some(question)) => {
                return Ok(Answer::new(Evidence::Thread, Outcome::Ask(question)));
            }
            (Place::Missing, None) => {
                return Ok(Answer::of(Evidence::Nothing, Err(End::ModuleMissing)));
            }
            (Place::Generated, None) => {
                return Ok(self.by_frame_pointer(arch, from <= Evidence::FramePointer));
            }
        };
        let answer = match from <= Evidence::Tables {
            true => self.by_tables(&site, from)?,
            false => None,
        };
        let is_damaged = matches!(
            answer,
            Some(Answer {
                outcome: Outcome::End(End::BadUnwindInfo),
                ..
            })
        );
        let mut answer = match answer {
            Some(answer) if !is_damaged => answer,
            _ => self.without_tables(&site, from, is_damaged)?,
        };
        // The rules that were cached before the change still hold.
        if site.has_changed() {
            answer = Answer::of(Evidence::Nothing, Err(End::ModuleMissing));
        }
        Ok(answer)
    }
}
