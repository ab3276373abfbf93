//! gzip, zstd and bzip2, one member after another.
//!
//! The libraries' own loops over members take the zeros with which `tar` and tape blocking pad a file, and
//! anything else after the last member, for damage.

use std::io::{self, BufRead, BufReader, Chain, Cursor, ErrorKind, Read};

type Input<R> = BufReader<Chain<Cursor<Vec<u8>>, R>>;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Format {
    Gzip,
    Zstd,
    Bzip2,
}

impl Format {
    /// The format of a member that begins so. `start` may be shorter than a magic number.
    fn of(start: &[u8]) -> Option<Self> {
        let has = |magic: &[u8]| magic.iter().zip(start).all(|(a, b)| a == b);
        match start {
            [] => None,
            _ if has(b"\x1f\x8b") => Some(Self::Gzip),
            _ if has(b"\x28\xb5\x2f\xfd") => Some(Self::Zstd),
            // A skippable frame, with which pzstd begins (RFC 8878, 3.1.2).
            &[first @ 0x50..=0x5f, ..] if has(&[first, 0x2a, 0x4d, 0x18]) => Some(Self::Zstd),
            _ if has(b"BZh") => Some(Self::Bzip2),
            _ => None,
        }
    }

    /// A decoder's error in our words. Only damage has the kind `InvalidData`.
    fn explain(self, error: io::Error) -> io::Error {
        let (kind, why) = match error.kind() {
            _ if error.raw_os_error().is_some() => return error,
            kind @ ErrorKind::UnexpectedEof => (kind, "is cut short".to_owned()),
            // As in zstd itself, since a few bytes could ask for 2 GiB. Its crate gives no error codes.
            _ if error.to_string().contains("requires too much memory") => (
                ErrorKind::Unsupported,
                "needs a window of over 128 MiB; decompress it first, with `zstd -d --long=31`"
                    .to_owned(),
            ),
            ErrorKind::FileTooLarge => return error,
            _ => (ErrorKind::InvalidData, format!("is damaged ({error})")),
        };
        let name = ["gzip", "zstd", "bzip2"][self as usize];
        io::Error::new(kind, format!("its {name} stream {why}"))
    }
}

enum State<R> {
    Plain(Input<R>),
    Between(Input<R>),
    Gzip(Box<flate2::bufread::GzDecoder<Input<R>>>),
    Zstd(zstd::Decoder<'static, Input<R>>),
    Bzip2(bzip2::bufread::BzDecoder<Input<R>>),
    Ended,
}

/// The contents of a stream that may be compressed. Each member's checksum is verified at its end.
pub(super) struct Decoder<R> {
    format: Option<Format>,
    state: State<R>,
}

impl<R: Read> Decoder<R> {
    pub fn new(mut stream: R) -> io::Result<Self> {
        let mut start = Vec::new();
        stream.by_ref().take(4).read_to_end(&mut start)?;
        let format = Format::of(&start).filter(|_| start.len() == 4);
        let input = BufReader::with_capacity(32 << 10, Cursor::new(start).chain(stream));
        let state = match format {
            Some(_) => State::Between(input),
            None => State::Plain(input),
        };
        Ok(Self { format, state })
    }

    pub fn is_compressed(&self) -> bool {
        self.format.is_some()
    }

    /// Leaves a member that has ended, or enters the next one.
    fn advance(&mut self) -> io::Result<()> {
        self.state = match std::mem::replace(&mut self.state, State::Ended) {
            State::Gzip(member) => State::Between(member.into_inner()),
            State::Zstd(member) => State::Between(member.finish()),
            State::Bzip2(member) => State::Between(member.into_inner()),
            State::Plain(_) | State::Ended => State::Ended,
            State::Between(mut input) => match input.fill_buf()? {
                [] => State::Ended,
                padding @ [0, ..] => {
                    let zeros = padding.iter().take_while(|&&byte| byte == 0).count();
                    input.consume(zeros);
                    State::Between(input)
                }
                start => match Format::of(start).filter(|&it| Some(it) == self.format) {
                    Some(Format::Gzip) => {
                        State::Gzip(flate2::bufread::GzDecoder::new(input).into())
                    }
                    Some(Format::Zstd) => {
                        State::Zstd(zstd::Decoder::with_buffer(input)?.single_frame())
                    }
                    Some(Format::Bzip2) => State::Bzip2(bzip2::bufread::BzDecoder::new(input)),
                    None => {
                        let why = "other data follows its compressed stream, and is not read";
                        return Err(io::Error::new(ErrorKind::UnexpectedEof, why));
                    }
                },
            },
        };
        Ok(())
    }
}

impl<R: Read> Read for Decoder<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let read = match &mut self.state {
                _ if buffer.is_empty() => return Ok(0),
                State::Ended => return Ok(0),
                State::Plain(input) => return input.read(buffer),
                State::Between(_) => Ok(0),
                State::Gzip(member) => member.read(buffer),
                State::Zstd(member) => member.read(buffer),
                State::Bzip2(member) => member.read(buffer),
            };
            match (read, self.format) {
                (Ok(0), _) => self.advance()?,
                (Err(error), Some(format)) => return Err(format.explain(error)),
                (read, _) => return read,
            }
        }
    }
}
