//! Files that are compressed as a whole, as recordings and core dumps often are when they are passed on,
//! and the tarball that `perf archive` writes.

use std::io::{self, ErrorKind, Read};
use std::path::Path;

/// What one input may grow to. Most of it goes to a temporary file.
const MAX_UNPACKED: u64 = 256 << 30;

/// The contents of a file or a pipe.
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

/// Decompresses a stream if it is in the gzip, zstd or bzip2 format, and says whether it was.
///
/// The result ends early where the stream is cut short or damaged, or passes 256 GiB, so that what came
/// before is still used. `warn` is then told why.
///
/// # Errors
///
/// If the first bytes cannot be read.
pub fn decompress(
    mut stream: Stream,
    warn: impl FnMut(String) + Send + 'static,
) -> io::Result<(Stream, bool)> {
    let mut start = Vec::new();
    stream.by_ref().take(4).read_to_end(&mut start)?;
    let format = FORMATS.iter().find(|(magic, ..)| start.starts_with(magic));
    let stream = Box::new(io::Cursor::new(start).chain(stream));
    let Some(&(_, format, decode)) = format else {
        return Ok((stream, false));
    };
    let unpacked = Unpacked {
        decoder: Some(decode(stream)?),
        room: MAX_UNPACKED,
        format,
        warn,
    };
    Ok((Box::new(unpacked), true))
}

/// Unpacks a tar archive into a folder, which can then be given to
/// [`Search::buildid_dir`](unspool_elf::Search::buildid_dir). Nothing is written outside the folder,
/// whatever the paths and links in the archive.
///
/// # Errors
///
/// If the archive is damaged or a file cannot be written. What came before has been unpacked.
pub fn unpack(archive: Stream, folder: &Path) -> io::Result<()> {
    tar::Archive::new(io::BufReader::new(archive)).unpack(folder)
}

/// A stream that ends where it is cut or damaged, so that what came before is still used.
struct Unpacked<W> {
    /// `None` after that.
    decoder: Option<Stream>,
    room: u64,
    format: &'static str,
    warn: W,
}

impl<W: FnMut(String)> Read for Unpacked<W> {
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
        (self.warn)(format!("its {} stream {why}", self.format));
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
            format: "zeros",
            warn: drop,
        };
        assert!((1..=1 << 20).contains(&io::copy(&mut endless, &mut io::sink()).unwrap()));
    }
}
