//! Where the running kernel keeps the fields that the program reads, from its description of its own
//! types (`Documentation/bpf/btf.rst`).

const MAGIC: u32 = 0xeb9f;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
/// Anonymous structs and unions lie two or three deep.
const MAX_NESTING: usize = 8;

/// The offsets of the fields, in bytes.
pub struct Fields {
    /// In `task_struct`.
    pub mm: i32,
    pub thread_pointer: i32,
    /// In `mm_struct`.
    pub start_stack: i32,
    /// In `vm_area_struct`.
    pub vm_start: i32,
    pub vm_end: i32,
    /// In `pt_regs`.
    pub sp: i32,
    pub pc: i32,
    /// The register in which Go code keeps its `g`: r14, or x28.
    pub go_register: i32,
}

impl Fields {
    pub fn read(btf: &[u8]) -> Option<Self> {
        let types = Types::parse(btf)?;
        let field = |path| types.offset(path);
        let (thread_pointer, pc, go_register) = if cfg!(target_arch = "x86_64") {
            (
                "task_struct.thread.fsbase",
                "pt_regs.ip",
                field("pt_regs.r14")?,
            )
        } else {
            let x28 = field("pt_regs.regs")? + 28 * 8;
            ("task_struct.thread.uw.tp_value", "pt_regs.pc", x28)
        };
        Some(Self {
            mm: field("task_struct.mm")?,
            thread_pointer: field(thread_pointer)?,
            start_stack: field("mm_struct.start_stack")?,
            vm_start: field("vm_area_struct.vm_start")?,
            vm_end: field("vm_area_struct.vm_end")?,
            sp: field("pt_regs.sp")?,
            pc: field(pc)?,
            go_register,
        })
    }
}

struct Types<'a> {
    /// Each `btf_type` with what follows it. The first has the id 1.
    list: Vec<&'a [u8]>,
    /// Those of them that are structs.
    structs: Vec<&'a [u8]>,
    strings: &'a [u8],
}

fn word(bytes: &[u8], index: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(4 * index..)?.first_chunk()?))
}

fn kind(entry: &[u8]) -> Option<u32> {
    Some(word(entry, 1)? >> 24 & 0x1f)
}

impl<'a> Types<'a> {
    fn parse(btf: &'a [u8]) -> Option<Self> {
        let body = btf.get(word(btf, 1)? as usize..)?;
        let section = |at| {
            body.get(word(btf, at)? as usize..)?
                .get(..word(btf, at + 1)? as usize)
        };
        let (mut rest, strings) = (section(2)?, section(4)?);
        let mut list = Vec::new();
        while !rest.is_empty() {
            let count = word(rest, 1)? as usize & 0xffff;
            let extra = match kind(rest)? {
                2 | 7..=12 | 16 | 18 => 0,
                1 | 14 | 17 => 4,
                3 => 12,
                6 | 13 => 8 * count,
                STRUCT | UNION | 15 | 19 => 12 * count,
                // A newer kind has an unknown size. The types that we need come early.
                _ => break,
            };
            let entry;
            (entry, rest) = rest.split_at_checked(12 + extra)?;
            list.push(entry);
        }
        let structs = list
            .iter()
            .copied()
            .filter(|entry| kind(entry) == Some(STRUCT))
            .collect();
        (word(btf, 0)? & 0xffff == MAGIC).then_some(Self {
            list,
            structs,
            strings,
        })
    }

    fn is_named(&self, entry: &[u8], name: &str) -> bool {
        let text = word(entry, 0).and_then(|at| self.strings.get(at as usize..));
        text.and_then(|text| text.strip_prefix(name.as_bytes())?.first()) == Some(&0)
    }

    /// `path` is a struct and its members, such as `task_struct.thread.fsbase`.
    fn offset(&self, path: &str) -> Option<i32> {
        let mut names = path.split('.');
        let outer = names.next()?;
        let is_outer = |entry: &&[u8]| self.is_named(entry, outer);
        let start = (0, self.structs.iter().copied().find(is_outer)?);
        let (offset, _) = names.try_fold(start, |(offset, entry), name| {
            let (inner, entry) = self.member(entry, name, 0)?;
            Some((offset + inner, entry))
        })?;
        // An instruction has 16 bits for it.
        i16::try_from(offset).ok().map(i32::from)
    }

    /// The offset and the type of a member, also of one inside an anonymous struct or union.
    fn member(&self, entry: &[u8], name: &str, depth: usize) -> Option<(u32, &'a [u8])> {
        if depth > MAX_NESTING || !matches!(kind(entry)?, STRUCT | UNION) {
            return None;
        }
        entry[12..].chunks(12).find_map(|member| {
            let inner = *self.list.get(word(member, 1)?.checked_sub(1)? as usize)?;
            let offset = (word(member, 2)? & 0xff_ffff) / 8;
            if self.is_named(member, "") {
                let (within, inner) = self.member(inner, name, depth + 1)?;
                return Some((offset + within, inner));
            }
            self.is_named(member, name).then_some((offset, inner))
        })
    }
}

/// The id, in [`own_types`], of the type that each of our functions claims.
pub const FUNCTION_TYPE: u32 = 3;

/// The kernel takes callbacks only from a program that has types. `static int f(void)` serves for
/// all, as the verifier follows a static function from each call, whatever its type says.
pub fn own_types() -> Vec<u8> {
    let strings = b"\0int\0f\0\0";
    let int = [1, 1 << 24, 4, 1 << 24 | 32];
    let prototype = [0, 13 << 24, 1];
    let function = [5, 12 << 24, 2];
    let types = [&int[..], &prototype, &function].concat();
    let size = 4 * types.len() as u32;
    let header = [1 << 16 | MAGIC, 24, 0, size, size, strings.len() as u32];
    let words = header.into_iter().chain(types);
    words.flat_map(u32::to_ne_bytes).chain(*strings).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `struct task { int a; struct { int a; struct inner b; }; }` and `struct inner { int a, b; }`
    fn sample() -> Vec<u8> {
        let strings = b"\0task\0a\0b\0";
        let (task, a, b) = (1, 6, 8);
        let of_two = STRUCT << 24 | 2;
        let types = [
            &[0, 1 << 24, 4, 32][..],
            &[task, of_two, 24, a, 1, 0, 0, 3, 64],
            &[0, of_two, 16, a, 1, 0, b, 4, 64],
            &[0, of_two, 8, a, 1, 0, b, 1, 32],
        ]
        .concat();
        let size = 4 * types.len() as u32;
        let words = [MAGIC, 24, 0, size, size, 10].into_iter().chain(types);
        words.flat_map(u32::to_ne_bytes).chain(*strings).collect()
    }

    #[test]
    fn members_are_found_through_anonymous_and_named_structs() {
        let btf = sample();
        let types = Types::parse(&btf).unwrap();
        let offsets = ["task.a", "task.b", "task.b.b", "task.c", "tas.a"].map(|p| types.offset(p));
        assert_eq!(offsets, [Some(0), Some(16), Some(20), None, None]);
    }

    #[test]
    fn damaged_types_end_the_search() {
        let whole = sample();
        assert!((0..whole.len()).all(|size| Types::parse(&whole[..size]).is_none()));
        for (at, byte) in (0..whole.len()).flat_map(|at| [0, 2, 3, 255].map(|byte| (at, byte))) {
            let mut btf = whole.clone();
            btf[at] = byte;
            assert_eq!(
                Types::parse(&btf).and_then(|types| types.offset("task.b.c")),
                None
            );
        }
    }
}
