//! The forms of `perf.data`.

use std::io::Cursor;

use unspool_perf::{Error, Recording, Warning};

use super::{Attr, Out, Seen, bare_session};

const MAGIC: u64 = u64::from_le_bytes(*b"PERFILE2");

pub struct Container {
    pub events: Vec<Attr>,
    pub records: Vec<Vec<u8>>,
    pub features: Vec<(u32, Vec<u8>)>,
}

impl Container {
    /// A recording of an x86-64 machine.
    pub fn new(event: &Attr, records: Vec<Vec<u8>>) -> Self {
        Self {
            events: vec![event.clone()],
            records,
            features: Vec::new(),
        }
        .arch("x86_64")
    }

    pub fn feature(mut self, id: u32, contents: Vec<u8>) -> Self {
        self.features.retain(|(other, _)| *other != id);
        self.features.push((id, contents));
        self.features.sort();
        self
    }

    pub fn arch(self, name: &str) -> Self {
        let contents = string(self.out(), name).bytes;
        self.feature(6, contents)
    }

    /// Names each event in EVENT_DESC.
    pub fn names(self, names: &[&str]) -> Self {
        let mut out = self
            .out()
            .u32(names.len() as u32)
            .u32(self.events[0].size as u32);
        for (event, name) in self.events.iter().zip(names) {
            out = string(out.raw(&event.bytes()).u32(1), name).words(&[event.id]);
        }
        self.feature(12, out.bytes)
    }

    fn out(&self) -> Out {
        self.events[0].out()
    }

    pub fn file(&self) -> Vec<u8> {
        let count = self.events.len() as u64;
        let entry = self.events[0].size as u64 + 16;
        let (attrs, data) = (104 + 8 * count, self.records.concat());
        let data_at = attrs + entry * count;
        let bits = self.features.iter().map(|(id, _)| 1 << id).sum();
        let mut out = self.out().words(&[
            MAGIC,
            104,
            entry,
            attrs,
            entry * count,
            data_at,
            data.len() as u64,
            0,
            0,
            bits,
            0,
            0,
            0,
        ]);
        out = self
            .events
            .iter()
            .fold(out, |out, event| out.words(&[event.id]));
        out = (0..).zip(&self.events).fold(out, |out, (index, event)| {
            out.raw(&event.bytes()).words(&[104 + 8 * index, 8])
        });
        out = out.raw(&data);
        let mut at = out.bytes.len() + 16 * self.features.len();
        for (_, contents) in &self.features {
            out = out.words(&[at as u64, contents.len() as u64]);
            at += contents.len();
        }
        self.features
            .iter()
            .fold(out, |out, (_, contents)| out.raw(contents))
            .bytes
    }

    pub fn pipe(&self) -> Vec<u8> {
        let events = self.events.iter().map(|event| {
            self.out()
                .raw(&event.bytes())
                .words(&[event.id])
                .record(64, 0)
        });
        let features = self.features.iter().map(|(id, contents)| {
            self.out()
                .words(&[(*id).into()])
                .raw(contents)
                .record(80, 0)
        });
        let header = self.out().words(&[MAGIC, 16]);
        events
            .chain(features)
            .fold(header, |out, record| out.raw(&record))
            .raw(&self.records.concat())
            .bytes
    }
}

fn string(out: Out, text: &str) -> Out {
    out.u32((text.len() as u32 + 1).next_multiple_of(8))
        .text(text)
}

pub fn round() -> Vec<u8> {
    Out::default().record(68, 0)
}

/// An entry of the table of build ids.
pub fn build_id(mode: u16, id: &[u8], path: &str) -> Vec<u8> {
    let out = Out::default()
        .u32(u32::MAX)
        .raw(id)
        .raw(&[0; 20][id.len()..])
        .u32(id.len() as u32);
    out.text(path).record(67, mode | 1 << 15)
}

/// As `perf record -z` writes records: flushed but never ended, and cut into pieces anywhere.
pub fn compressed(records: &[Vec<u8>], piece_size: usize, kind: u32) -> Vec<Vec<u8>> {
    use std::io::Write;
    let mut encoder = zstd::Encoder::new(Vec::new(), 1).unwrap();
    records
        .iter()
        .for_each(|record| encoder.write_all(record).unwrap());
    encoder.flush().unwrap();
    let record = |piece: &[u8]| match kind {
        81 => Out::default().raw(piece).record(kind, 0),
        _ => Out::default()
            .words(&[piece.len() as u64])
            .raw(piece)
            .raw(&[0; 8][piece.len() % 8..])
            .record(kind, 0),
    };
    encoder.get_ref().chunks(piece_size).map(record).collect()
}

/// All that reading a recording gives.
#[derive(Debug, Default, PartialEq)]
pub struct Outcome {
    pub samples: Vec<Seen>,
    pub warnings: Vec<Warning>,
    pub error: Option<String>,
}

impl Outcome {
    pub fn of(opened: Result<Recording, Error>) -> Self {
        let mut outcome = Self::default();
        let result = opened.and_then(|mut recording| {
            let result = (|| {
                while let Some(sample) = recording.next_sample()? {
                    outcome.samples.push(Seen::of(&sample));
                }
                Ok(())
            })();
            outcome.warnings = recording.warnings();
            result
        });
        outcome.error = result.err().map(|error| error.to_string());
        outcome
    }

    pub fn times(&self) -> Vec<u64> {
        self.samples.iter().map(|sample| sample.time).collect()
    }

    pub fn is_clean(&self) -> bool {
        self.warnings.is_empty() && self.error.is_none()
    }
}

pub fn stream(bytes: &[u8]) -> Result<Recording, Error> {
    Recording::from_reader(Cursor::new(bytes.to_vec()), "input", bare_session())
}

/// Reads the bytes from a reader and from a file, which must come to the same.
pub fn read(bytes: &[u8]) -> Outcome {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let mut mapped = Outcome::of(Recording::open(&file, bare_session()));
    mapped.error = mapped
        .error
        .map(|error| error.replace(file.path().to_str().unwrap(), "input"));
    assert_eq!(mapped, Outcome::of(stream(bytes)));
    mapped
}
