//! What one thread's samples say about who calls whom, at each depth of its stack.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use crate::module::Site;
use crate::{AddressSpace, End, Frame, Method, Trace};

/// A thread is steady once this many samples have had the outer frames of the one before...
const MIN_STEADY_SAMPLES: u64 = 16;
/// ...and for as long as they outnumber by this factor those in which a caller had changed.
const STEADY_RATIO: u64 = 100;

/// A function at one depth of the stack.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Activation {
    sp: u64,
    /// The id of the module's handle, if there is one.
    module: Option<u64>,
    /// The runtime address of the function's start, or of the frame where that is not known.
    function: u64,
}

impl Activation {
    fn of(space: &AddressSpace, frame: &Frame) -> Self {
        let address = frame.lookup_address();
        let site = Site::of_frame(space, frame.code_address());
        let offset =
            site.and_then(|site| Some(site.instruction().wrapping_sub(function_start(&site)?)));
        let function = address.wrapping_sub(offset.unwrap_or(0));
        Self {
            sp: frame.sp,
            module: module_of(space, frame),
            function,
        }
    }
}

fn function_start(site: &Site<'_>) -> Option<u64> {
    let (image, address) = (site.walked_image(), site.instruction());
    let start = image.table_entry(address).map(|entry| entry.start);
    start.or_else(|| Some(image.function(address)?.address))
}

fn module_of(space: &AddressSpace, frame: &Frame) -> Option<u64> {
    Some(space.lookup(frame.lookup_address())?.module()?.id())
}

/// What was last seen just outside an activation.
struct Link {
    /// `None` for a root.
    caller: Option<(Frame, Activation)>,
    /// The last sample whose stack had this link, as found or as stitched.
    last_sample: u64,
    /// Whether a second sample has shown it.
    confirmed: bool,
    /// Whether some earlier sample showed another caller.
    contested: bool,
}

#[derive(Default)]
pub(super) struct History {
    links: BTreeMap<Activation, Link>,
    samples: u64,
    /// How often the outer half of a snapshot had the callers that the sample before had there.
    held: u64,
    /// How often it had another.
    changed: u64,
}

impl History {
    pub fn len(&self) -> usize {
        self.links.len()
    }

    /// Notes every link in a trace, and returns the activation of its last frame.
    pub fn learn(&mut self, space: &AddressSpace, trace: Trace<'_>) -> Option<Activation> {
        let (leaf, outermost) = (trace.frames.first()?, trace.frames.last()?);
        self.samples += 1;
        let reach = if trace.end == End::SnapshotExhausted {
            trace.end_address
        } else {
            outermost.sp
        };
        let middle = leaf.sp.midpoint(reach);
        let (mut activation, mut held, mut changed) = (Activation::of(space, leaf), false, false);
        for frame in &trace.frames[1..] {
            let frame = Frame::at(frame.code_address(), frame.sp, Method::Stitched);
            let known = self
                .links
                .get(&activation)
                .and_then(|link| Some((link.caller?, link.last_sample)));
            let same = known
                .filter(|((old, at), _)| *old == frame && at.module == module_of(space, &frame));
            if frame.sp > middle && known.is_some_and(|(_, sample)| sample + 1 == self.samples) {
                held |= same.is_some();
                changed |= same.is_none();
            }
            let outer = same.map_or_else(|| Activation::of(space, &frame), |((_, at), _)| at);
            self.note(activation, Some((frame, outer)));
            activation = outer;
        }
        if trace.end == End::Root {
            self.note(activation, None);
        }
        self.held += u64::from(held && !changed);
        self.changed += u64::from(changed);
        Some(activation)
    }

    fn note(&mut self, activation: Activation, caller: Option<(Frame, Activation)>) {
        let last_sample = self.samples;
        let revise = |link: &mut Link| {
            *link = Link {
                caller,
                last_sample,
                confirmed: true,
                contested: link.contested || link.caller != caller,
            };
        };
        let first = Link {
            caller,
            last_sample,
            confirmed: false,
            contested: false,
        };
        self.links
            .entry(activation)
            .and_modify(revise)
            .or_insert(first);
    }

    /// Appends the callers outside `activation`, and says whether they reach a root.
    ///
    /// A link is believed if two samples show it and none another. A recursive program contests
    /// nearly every link, so one is also believed if the sample just before had it, and samples come
    /// so fast that the outer frames hardly ever change from one to the next.
    pub fn complete(
        &mut self,
        space: &AddressSpace,
        mut activation: Activation,
        frames: &mut Vec<Frame>,
    ) -> bool {
        let steady = self.held >= MIN_STEADY_SAMPLES.max(self.changed.saturating_mul(STEADY_RATIO));
        let mut old_links = Vec::new();
        while let Some(link) = self.links.get_mut(&activation) {
            let Some((frame, outer)) = link.caller else {
                if link.contested {
                    break;
                }
                for activation in old_links {
                    self.links
                        .entry(activation)
                        .and_modify(|link| link.last_sample = self.samples);
                }
                return true;
            };
            let recent = link.last_sample + 1 == self.samples;
            let believed = if link.contested {
                recent && steady
            } else {
                recent || link.confirmed
            };
            if !believed || outer.sp <= activation.sp || outer.module != module_of(space, &frame) {
                break;
            }
            // A recent link stays recent even if the chain breaks further out.
            if recent {
                link.last_sample = self.samples;
            } else {
                old_links.push(activation);
            }
            frames.push(frame);
            activation = outer;
        }
        false
    }
}
