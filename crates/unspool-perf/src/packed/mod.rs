//! Files that are compressed as a whole, as recordings and core dumps often are when they are passed on,
//! and the tarball that `perf archive` writes.

mod archive;
mod decoder;

use std::io::{self, Read};

pub use self::archive::unpack;

/// What one input may grow to. Most of it goes to a temporary file.
const MAX_UNPACKED: u64 = 256 << 30;

/// The contents of a file or a pipe.
pub type Stream = Box<dyn Read + Send>;

/// Decompresses a stream if it is in the gzip, zstd or bzip2 format, and says whether it was.
///
/// The result ends early where the stream is cut short or passes 256 GiB, so that what came before is still
/// used. `warn` is then told why. If the stream is damaged, reading fails with `InvalidData`. What was read
/// before may then be wrong too, since a checksum does not tell where the damage is.
///
/// # Errors
///
/// If the first bytes cannot be read.
pub fn decompress(
    stream: Stream,
    warn: impl FnMut(String) + Send + 'static,
) -> io::Result<(Stream, bool)> {
    let decoder = decoder::Decoder::new(stream)?;
    if !decoder.is_compressed() {
        return Ok((Box::new(decoder), false));
    }
    let unpacked = Unpacked {
        decoder: Some(decoder),
        room: MAX_UNPACKED,
        warn,
    };
    Ok((Box::new(unpacked), true))
}

/// A stream that ends where it is cut, so that what came before is still used.
struct Unpacked<R, W> {
    /// `None` after that.
    decoder: Option<R>,
    room: u64,
    warn: W,
}

impl<R: Read, W: FnMut(String)> Read for Unpacked<R, W> {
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
                "it holds more than {} GiB, and the rest is not read",
                MAX_UNPACKED >> 30
            ),
            Err(error) if error.raw_os_error().is_some() => return Err(error),
            Err(error) if error.kind() == io::ErrorKind::InvalidData => {
                self.decoder = None;
                return Err(error);
            }
            Err(error) => error.to_string(),
        };
        (self.warn)(why);
        self.decoder = None;
        Ok(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_ends_at_the_limit() {
        let mut endless = Unpacked {
            decoder: Some(io::repeat(0)),
            room: 1 << 20,
            warn: drop,
        };
        assert!((1..=1 << 20).contains(&io::copy(&mut endless, &mut io::sink()).unwrap()));
    }
}
