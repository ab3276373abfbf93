//! Answers where no table has a good row: from the machine code, or else by the frame pointer.

use super::answer::Attempt;
use super::{Answer, Evidence, Lookup};
use crate::module::{Site, Wanted};
use crate::rule::{CodeAddress, Columns, End, Rule};
use crate::sources::Image;
use crate::sources::code::{self, CodeRow};
use crate::{Arch, quirks};

impl Lookup {
    #[inline(never)]
    pub(super) fn without_tables<'a, R: Columns>(
        &mut self,
        site: &Site<'a>,
        from: Evidence,
        is_damaged: bool,
    ) -> Result<Answer<R>, Wanted<'a>> {
        if let Some(rule) = quirks::hotspot::interpreter_rule(site.main.image(), site.address) {
            let facts = site.main.arch().facts();
            return Ok(match rule {
                Ok(rule) if from <= Evidence::FramePointer && self.frame_pointers => {
                    Answer::of(Evidence::FramePointer, Ok(R::from_rule(rule, facts)))
                }
                _ => Answer::of(Evidence::Nothing, Err(End::NoUnwindInfo)),
            });
        }
        let by_code = if from <= Evidence::Code {
            self.by_code(site)?
        } else {
            None
        };
        let answer = match by_code {
            Some(answer) => answer,
            None => {
                let is_allowed =
                    from <= Evidence::FramePointer && site.whole_image()?.is_generated();
                self.by_frame_pointer(site.main.arch(), is_allowed)
            }
        };
        Ok(Answer {
            is_damaged,
            ..answer
        })
    }

    #[inline(never)]
    pub(super) fn by_code_without_symbols<R: Columns>(
        &mut self,
        main: Image<'_>,
        address: CodeAddress,
    ) -> Option<Answer<R>> {
        let scratch = self.scratch.code.as_mut()?;
        let row = code::row_without_symbols(scratch, main, address)?;
        (!self.ghc.is_haskell(main, address.lookup_address())).then(|| of_code(main, address, row))
    }

    pub(super) fn by_code<'a, R: Columns>(&mut self, site: &Site<'a>) -> Attempt<'a, R> {
        let Some(scratch) = (self.scratch.code.as_mut()).filter(|_| cfg!(feature = "analysis"))
        else {
            return Ok(None);
        };
        let main = site.main.image();
        if self.ghc.is_haskell(main, site.instruction()) {
            return Ok(Some(Answer::of(Evidence::Code, Err(End::StackSwitch))));
        }
        // On x86-64 an FDE tells as much of a function as its symbol would.
        let is_bounded =
            main.arch() == Arch::X86_64 && main.table_entry(site.instruction()).is_some();
        let image = if is_bounded {
            main
        } else {
            site.whole_image()?
        };
        #[cfg(feature = "analysis-x86")]
        if let Some(rule) = quirks::luajit::trace_rule(image, site.address) {
            let rule = R::from_rule(rule, image.arch().facts());
            return Ok(Some(Answer::of(Evidence::Code, Ok(rule))));
        }
        if let Some(row) = code::row(scratch, image, site.address) {
            return Ok(Some(of_code(image, site.address, row)));
        }
        let rule = match quirks::julia::edge_rule(image, site.address) {
            Some(rule) => Ok(R::from_rule(rule, image.arch().facts())),
            None if quirks::is_thread_entry(image, site.address) => Err(End::Root),
            None => return Ok(None),
        };
        Ok(Some(Answer::of(Evidence::Code, rule)))
    }

    pub(super) fn by_frame_pointer<R: Columns>(&self, arch: Arch, is_allowed: bool) -> Answer<R> {
        match Rule::by_frame_pointer(arch.facts()).filter(|_| is_allowed && self.frame_pointers) {
            Some(rule) => Answer::of(Evidence::FramePointer, Ok(R::from_rule(rule, arch.facts()))),
            None => Answer::of(Evidence::Nothing, Err(End::NoUnwindInfo)),
        }
    }
}

pub(super) fn of_code<R: Columns>(
    image: Image<'_>,
    address: CodeAddress,
    row: CodeRow<R>,
) -> Answer<R> {
    Answer {
        range: quirks::without_system_calls(image, image.instruction(address), &row.pcs),
        is_for_pcs: !row.holds_at_calls || image.coarse_tables().next().is_some(),
        ..Answer::of(Evidence::Code, row.rule)
    }
}
