//! A sample with its unwound chain in place of its registers and snapshot, as `inject` and the recorder
//! write it.

use unspool::{End, Frame, Method};

use crate::sample::Stack;
use crate::wire::attr::{Attr, field};
use crate::wire::sample::{abi, context};
use crate::wire::{Cursor, Endian, Header, labels};
use crate::{DetachedSample, Sample};

/// The fields after the stack. A word of zeros is a valid value for each.
const LATER_FIELDS: u64 = !(2 * field::STACK_USER - 1) & !field::IDENTIFIER;
const MAX_RECORD: usize = u16::MAX as usize;

/// Appends the sample. One that has more frames than a record holds keeps the innermost.
pub fn rewrite(record: &[u8], attr: &Attr, stack: &Stack, out: &mut Vec<u8>) {
    let fields = &stack.fields;
    let before = &record[..fields.callchain.start - attr.size_of(field::CALLCHAIN)];
    let between = &record[fields.callchain.end.max(fields.raw.end)..fields.user_state.start];
    let after = match fields.abi > abi::BITS_64 {
        true => &[0; 8 * 64][..attr.size_of(LATER_FIELDS)],
        false => &record[fields.user_state.end..],
    };

    let (kernel, mut user) = stack.frames.split_at(stack.kernel_depth);
    // The recorded markers say more than ours would: whether it was a guest, for one.
    let recorded = Cursor::new(record, Endian::HOST).words(fields.callchain.clone());
    let recorded = recorded
        .take_while(|&word| word != context::USER && word != context::USER_DEFERRED)
        .take(if kernel.is_empty() { 0 } else { usize::MAX });
    let sampled = kernel
        .first()
        .filter(|frame| frame.method() == Method::Sampled);
    let kernel = recorded.chain(
        sampled
            .into_iter()
            .flat_map(|frame| [context::KERNEL, frame.address()]),
    );

    let (start, mut end) = (out.len(), (stack.end, stack.end_address));
    loop {
        let chain = (kernel.clone())
            .chain(user.first().map(|_| context::USER))
            .chain(labels::chain(user));
        out.extend_from_slice(before);
        out.extend([0; 8]);
        chain.for_each(|word| out.extend_from_slice(&word.to_ne_bytes()));
        let count = (out.len() - start - before.len()) as u64 / 8 - 1;
        out[start + before.len()..][..8].copy_from_slice(&count.to_ne_bytes());
        labels::write(&record[fields.raw.clone()], user, end.0, end.1, out);
        out.extend_from_slice(between);
        out.extend_from_slice(after);

        let size = out.len() - start;
        if size <= MAX_RECORD {
            return out[start + Header::SIZE - 2..][..2]
                .copy_from_slice(&(size as u16).to_ne_bytes());
        }
        out.truncate(start);
        if user.is_empty() {
            return;
        }
        user = &user[..user.len().saturating_sub((size - MAX_RECORD).div_ceil(10))];
        end = (End::DepthLimit, user.last().map_or(0, Frame::address));
    }
}

/// For a profiler that walks its samples itself.
impl DetachedSample {
    /// The user frames that the kernel found by frame pointers, until others are set.
    pub fn user_frames(&self) -> &[Frame] {
        &self.stack.frames[self.stack.kernel_depth..]
    }

    /// Gives it the result of a walk.
    pub fn set_user_frames(&mut self, frames: &[Frame], end: End, end_address: u64) {
        self.stack.frames.truncate(self.stack.kernel_depth);
        self.stack.frames.extend_from_slice(frames);
        (self.stack.end, self.stack.end_address) = (end, end_address);
    }

    /// The sample with the frames that it has now.
    pub fn as_sample(&self) -> Option<Sample<'_>> {
        self.samples().next()
    }
}
