//! The lines of a stack, after perf's `sample__fprintf_callchain`.

use unspool::{Frame, Method};
use unspool_perf::Sample;

use super::fields::{Field, Fields};
use crate::names::{Function, Site, printed_address};
use crate::stacks::{Format, MAX_STACK_BYTES, Shown};
use crate::text::file_name;

/// In a site's text, where the frame's address goes. No name holds a control character.
const ADDRESS: u8 = 1;
/// Where the marks go that depend on how the frame was found.
const MARKS: u8 = 2;

/// A site's lines in [`FrameLines::sites`].
#[derive(Clone, Copy)]
pub struct Text {
    start: u32,
    end: u32,
    /// Whether it is one line with neither placeholder, which stands between the address and the marks.
    is_plain: bool,
}

/// Prints frames by copying the text that was made for each address when it was first met.
pub struct FrameLines {
    pub out: Vec<u8>,
    /// What a frame begins with: a tab, or a space where it shares the header's line.
    pub indent: u8,
    pub full_source_path: bool,
    fields: Fields,
    sites: Vec<u8>,
}

impl FrameLines {
    pub fn new(fields: Fields) -> Self {
        Self {
            out: Vec::new(),
            indent: b'\t',
            full_source_path: false,
            fields,
            sites: Vec::new(),
        }
    }

    pub fn site_bytes(&self) -> usize {
        self.sites.len()
    }

    pub fn forget_sites(&mut self) {
        self.sites.clear();
    }

    pub fn text(&mut self, site: &Site) -> Text {
        let start = self.sites.len() as u32;
        let is_plain = site.inlined.is_empty() && !self.fields.has(Field::Srcline);
        if is_plain {
            self.names(site, &site.function, false);
        } else {
            site.inlined
                .iter()
                .for_each(|function| self.template(site, function, true));
            self.template(site, &site.function, false);
        }
        Text {
            start,
            end: self.sites.len() as u32,
            is_plain,
        }
    }

    fn template(&mut self, site: &Site, function: &Function, is_inlined: bool) {
        self.sites.push(ADDRESS);
        self.names(site, function, is_inlined);
        self.sites.extend([MARKS, b'\n']);
        if self.fields.has(Field::Srcline) {
            let line = match &function.source {
                Some((file, line)) if self.full_source_path => format!("  {file}:{line}\n"),
                Some((file, line)) => format!("  {}:{line}\n", file_name(file)),
                None => format!("  {}[{:x}]\n", file_name(&site.dso), site.dso_offset),
            };
            self.sites.extend(line.bytes());
        }
    }

    fn names(&mut self, site: &Site, function: &Function, is_inlined: bool) {
        let (fields, text) = (self.fields, &mut self.sites);
        if fields.has(Field::Sym) {
            text.push(b' ');
            text.extend_from_slice(function.name.as_deref().unwrap_or("[unknown]").as_bytes());
            if fields.has(Field::Symoff) && function.name.is_some() && site.function.name.is_some()
            {
                push_offset(text, site.offset);
            }
        }
        if is_inlined {
            text.extend_from_slice(b" (inlined)");
        } else if fields.has(Field::Dso) || fields.has(Field::Dsoff) {
            text.extend_from_slice(b" (");
            text.extend_from_slice(site.dso.as_bytes());
            if fields.has(Field::Dsoff) && site.dso != "[unknown]" {
                push_offset(text, site.dso_offset);
            }
            text.push(b')');
        }
    }
}

impl Format for FrameLines {
    type Site = Text;

    fn add_site(&mut self, site: Site, _: &Sample<'_>, _: &Frame) -> Text {
        self.text(&site)
    }

    #[inline(always)]
    fn add_frame(&mut self, shown: Shown, site: Text) {
        // The caller sees that there is too much, and stops.
        if self.out.len() > MAX_STACK_BYTES {
            return;
        }
        let (fields, indent, out) = (self.fields, self.indent, &mut self.out);
        let text = &self.sites[site.start as usize..site.end as usize];
        let address = |out: &mut Vec<u8>| {
            out.push(indent);
            if fields.has(Field::Ip) {
                out.extend_from_slice(&padded_hex(printed_address(&shown.frame)));
            }
        };
        let marks = |out: &mut Vec<u8>| {
            let mark = match shown.frame.method() {
                _ if shown.is_tail_caller => "tail_call",
                method if method == Method::Stitched || fields.has(Field::Method) => method.name(),
                _ => return,
            };
            [" [", mark, "]"]
                .iter()
                .for_each(|part| out.extend_from_slice(part.as_bytes()));
        };
        if site.is_plain {
            address(out);
            out.extend_from_slice(text);
            marks(out);
            out.push(b'\n');
            return;
        }
        let mut rest = text;
        while let Some(at) = memchr::memchr2(ADDRESS, MARKS, rest) {
            out.extend_from_slice(&rest[..at]);
            if rest[at] == ADDRESS {
                address(out)
            } else {
                marks(out)
            }
            rest = &rest[at + 1..];
        }
        out.extend_from_slice(rest);
    }
}

fn push_offset(text: &mut Vec<u8>, offset: u64) {
    text.extend_from_slice(b"+0x");
    text.extend_from_slice(padded_hex(offset).trim_ascii_start());
}

/// `%16x`, eight digits at a time: `format!` would cost more than all the rest of a frame.
#[inline]
fn padded_hex(value: u64) -> [u8; 16] {
    const ONES: u64 = 0x0101_0101_0101_0101;
    let digits = |half: u64| {
        let spread = (half | half << 16) & 0x0000_ffff_0000_ffff;
        let spread = (spread | spread << 8) & 0x00ff_00ff_00ff_00ff;
        let nibbles = (spread | spread << 4) & (0x0f * ONES);
        let is_letter = (nibbles + 6 * ONES) >> 4 & ONES;
        u128::from(nibbles + u64::from(b'0') * ONES + is_letter * u64::from(b'a' - b'9' - 1))
    };
    let text = digits(value >> 32) << 64 | digits(value & 0xffff_ffff);
    let leading_zeros = !(u128::MAX >> ((value | 1).leading_zeros() / 4 * 8));
    (text ^ (leading_zeros & u128::from_ne_bytes([b'0' ^ b' '; 16]))).to_be_bytes()
}

#[cfg(test)]
mod tests {
    use super::padded_hex;

    #[test]
    fn hex_is_what_format_gives() {
        for seed in [0, 1, 9, 10, 15, 0xfedc_ba98_7654_3210, u64::MAX] {
            for value in (0..64).flat_map(|shift| [seed >> shift, seed << shift]) {
                assert_eq!(padded_hex(value), format!("{value:16x}").as_bytes());
            }
        }
    }
}
