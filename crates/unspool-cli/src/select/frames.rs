//! Choosing samples and frames by the names of their functions. The options are pprof's.

use clap::Args;
use regex_lite::Regex;

use crate::names::Site;

#[derive(Args, Clone)]
#[command(next_help_heading = "Selecting samples")]
pub struct FrameFilter {
    /// Only stacks with a function whose name matches (repeatable)
    #[arg(long, value_name = "REGEX")]
    focus: Vec<Regex>,
    /// No stacks with a function whose name matches (repeatable)
    #[arg(long, value_name = "REGEX")]
    ignore: Vec<Regex>,
    /// Take the functions whose names match out of each stack (repeatable)
    #[arg(long, value_name = "REGEX")]
    hide: Vec<Regex>,
    /// Take the native frames of Python's interpreter out of each stack
    #[arg(long)]
    pub hide_interpreter: bool,
}

/// Which of `--focus` and `--ignore` some frames match.
#[derive(Clone, Copy, Default)]
pub struct Matches {
    focus: bool,
    ignore: bool,
}

impl Matches {
    pub fn add(&mut self, other: Self) {
        self.focus |= other.focus;
        self.ignore |= other.ignore;
    }
}

impl FrameFilter {
    pub fn judges_stacks(&self) -> bool {
        !self.focus.is_empty() || !self.ignore.is_empty()
    }

    pub fn is_empty(&self) -> bool {
        !self.judges_stacks() && self.hide.is_empty()
    }

    pub fn matches(&self, site: &Site) -> Matches {
        let has = |patterns| {
            site.functions()
                .any(|function| is_match(patterns, &site.label(function)))
        };
        Matches {
            focus: has(&self.focus),
            ignore: has(&self.ignore),
        }
    }

    pub fn takes(&self, stack: Matches) -> bool {
        (stack.focus || self.focus.is_empty()) && !stack.ignore
    }

    /// What is left of a site. The outermost function that is left stands as the one whose code it is.
    pub fn without_hidden(&self, mut site: Site) -> Option<Site> {
        if self.hide.is_empty() {
            return Some(site);
        }
        if is_match(&self.hide, &site.label(&site.function)) {
            site.start = None;
        }
        let mut functions = std::mem::take(&mut site.inlined);
        functions.push(site.function.clone());
        functions.retain(|function| !is_match(&self.hide, &site.label(function)));
        site.function = functions.pop()?;
        site.inlined = functions;
        Some(site)
    }
}

fn is_match(patterns: &[Regex], name: &str) -> bool {
    patterns.iter().any(|pattern| pattern.is_match(name))
}
