//! Inputs that are compressed as a whole, as recordings and core dumps often are for the journey.

use std::fs::File;
use std::io::{self, ErrorKind, IsTerminal, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::output::warn;

/// What one input may grow to. Most of it goes to a temporary file.
const MAX_UNPACKED: u64 = 256 << 30;

pub type Stream = Box<dyn Read + Send>;
type Decode = fn(Stream) -> io::Result<Stream>;

const FORMATS: [(&[u8], &str, Decode); 3] = [
    (b"\x1f\x8b", "gzip", |packed| {
        Ok(Box::new(flate2::read::MultiGzDecoder::new(packed)))
    }),
    (b"\x28\xb5\x2f\xfd", "zstd", |packed| {
        Ok(Box::new(zstd::Decoder::new(packed)?))
    }),
    (b"BZh", "bzip2", |packed| {
        Ok(Box::new(bzip2::read::MultiBzDecoder::new(packed)))
    }),
];

/// The contents of a pipe, of `-` or of a compressed file, which messages call `name`. `None` for
/// anything else: that is better opened by its path.
pub fn open(path: &Path, name: &str) -> Result<Option<Stream>> {
    let is_stdin = path.as_os_str() == "-";
    ensure!(
        !is_stdin || !io::stdin().is_terminal(),
        "standard input is a terminal; give a file or a pipe"
    );
    let mut stream: Stream = match is_stdin {
        true => Box::new(io::stdin()),
        false if path.is_dir() || !path.exists() => return Ok(None),
        false => Box::new(File::open(path).with_context(|| name.to_owned())?),
    };
    let mut start = Vec::new();
    let peeked = stream.by_ref().take(4).read_to_end(&mut start);
    peeked.with_context(|| name.to_owned())?;
    let format = FORMATS.iter().find(|(magic, ..)| start.starts_with(magic));
    let stream = Box::new(io::Cursor::new(start).chain(stream));
    Ok(match format {
        Some(&(_, format, decode)) => Some(Box::new(Unpacked {
            decoder: Some(decode(stream)?),
            room: MAX_UNPACKED,
            what: format!("{name}: its {format} stream"),
        })),
        None if is_stdin || !path.is_file() => Some(stream),
        None => None,
    })
}

/// A stream that ends where it is cut or damaged, so that what came before is still used.
struct Unpacked {
    /// `None` after that.
    decoder: Option<Stream>,
    room: u64,
    what: String,
}

impl Read for Unpacked {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(decoder) = &mut self.decoder else {
            return Ok(0);
        };
        let why = match decoder.read(buffer) {
            Ok(count) if count as u64 <= self.room => {
                self.room -= count as u64;
                return Ok(count);
            }
            Ok(_) => format!(
                "holds more than {} GiB, and the rest is not read",
                MAX_UNPACKED >> 30
            ),
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => "is cut short".to_owned(),
            Err(error) if error.raw_os_error().is_some() => return Err(error),
            Err(error) => format!("is damaged, so what was read may be too: {error}"),
        };
        warn(format_args!("{} {why}", self.what));
        self.decoder = None;
        Ok(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_ends_at_the_limit() {
        let decoder = Some(Box::new(io::repeat(0)) as Stream);
        let mut endless = Unpacked {
            decoder,
            room: 1 << 20,
            what: "zeros".to_owned(),
        };
        assert!((1..=1 << 20).contains(&io::copy(&mut endless, &mut io::sink()).unwrap()));
    }
}
