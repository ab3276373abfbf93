//! Go's table of functions, in each of its forms.

/// The first byte of the magic number of Go 1.16, 1.18 and 1.20.
pub const GO_FORMS: [u8; 3] = [0xfa, 0xf0, 0xf1];

/// One function of a [`go_table`].
#[derive(Clone, Debug, Default)]
pub struct GoSpec {
    /// Its name.
    pub name: &'static str,
    /// Its `FuncFlag`.
    pub flags: u8,
    /// How far sp is below its value at the entry, and for how many bytes of code.
    pub frames: Vec<(i32, u32)>,
    /// The same for the line, in `main.go`.
    pub lines: Vec<(i32, u32)>,
    /// The same for the index of the inlined call.
    pub inlined: Vec<(i32, u32)>,
}

/// Where every function's inlined calls are said to be, in a program whose `gofunc` is 0.
pub const GO_TREE: u64 = 0x5000;

/// The table of 64-bit functions that follow each other from `text` on. Instructions take a
/// multiple of `quantum` bytes.
pub fn go_table(form: u8, quantum: u8, text: u64, functions: &[GoSpec]) -> Vec<u8> {
    let is_absolute = form == 0xfa;
    let (width, base) = if is_absolute { (8, text) } else { (4, 0) };
    let address = |value: u64| value.to_le_bytes()[..width].to_vec();
    let (mut names, mut values) = (Vec::new(), vec![0]);
    let (mut index, mut records) = (Vec::new(), Vec::new());
    let (index_size, mut start) = (
        ((2 * functions.len() + 1) * width).next_multiple_of(8),
        base,
    );
    for function in functions {
        let size = function.frames.iter().map(|&(_, length)| length).sum();
        let [frames, files, lines, inlined] = [
            &function.frames,
            &vec![(0, size)],
            &function.lines,
            &function.inlined,
        ]
        .map(|runs| add_values(&mut values, runs, quantum));
        index.extend(
            [start, (index_size + records.len()) as u64]
                .map(address)
                .concat(),
        );
        records.extend(address(start));
        let mut fields = vec![names.len() as u32, 0, 0, frames, files, lines, 3, 0];
        fields.extend((form == 0xf1).then_some(1));
        fields.extend([u32::from_le_bytes([0, function.flags, 0, 4]), 0, 0, inlined]);
        records.extend(fields.into_iter().flat_map(u32::to_le_bytes));
        records.resize(records.len().next_multiple_of(width), 0);
        records.extend([0, 0, 0, GO_TREE].map(address).concat());
        names.extend(function.name.bytes().chain([0]));
        start += u64::from(size);
    }
    index.extend(address(start));
    index.resize(index_size, 0);

    let mut header = vec![functions.len() as u64, 1];
    header.extend((!is_absolute).then_some(0));
    let mut body = Vec::new();
    let header_size = 8 * (header.len() + 6);
    for part in [names, vec![0; 4], b"main.go\0".to_vec(), values, index] {
        body.resize(body.len().next_multiple_of(8), 0);
        header.push((header_size + body.len()) as u64);
        body.extend(part);
    }
    let magic = [form, 0xff, 0xff, 0xff, 0, 0, quantum, 8];
    let header = header.into_iter().flat_map(u64::to_le_bytes);
    magic
        .into_iter()
        .chain(header)
        .chain(body)
        .chain(records)
        .collect()
}

/// Appends a table of values by address, and gives its offset.
fn add_values(values: &mut Vec<u8>, runs: &[(i32, u32)], quantum: u8) -> u32 {
    let (offset, mut last) = (values.len() as u32, -1);
    for &(value, length) in runs {
        let change = value - std::mem::replace(&mut last, value);
        for mut number in [
            ((change << 1) ^ (change >> 31)) as u32,
            length / u32::from(quantum),
        ] {
            while number >= 0x80 {
                values.push(number as u8 | 0x80);
                number >>= 7;
            }
            values.push(number as u8);
        }
    }
    values.push(0);
    if runs.is_empty() { 0 } else { offset }
}
