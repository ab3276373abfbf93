//! The limits on waiting records, made small.

use std::io;

use unspool_elf::{Binaries, Search};

use super::pool::Room;
use crate::{Error, Recording, Session};

const SAMPLES: u64 = 8000;

/// Reads one round of 8 MiB from a pipe, the newest sample first, and counts those that were late.
fn late_records(room: Room) -> Result<u64, Error> {
    let header = |kind: u64, size: u64| kind | size << 48;
    let (sample_time, sample_id_all) = (1 << 2, 1 << 18);
    let mut words = vec![u64::from_le_bytes(*b"PERFILE2"), 16];
    words.extend([
        header(64, 72),
        64 << 32,
        0,
        1,
        sample_time,
        0,
        sample_id_all,
        0,
        0,
    ]);
    for time in (1..=SAMPLES).rev() {
        words.extend([header(9, 1024), time].into_iter().chain([0; 126]));
    }
    let bytes: Vec<_> = words.into_iter().flat_map(u64::to_le_bytes).collect();
    let session = Session::new(Binaries::new(Search::new()));
    let mut recording = Recording::from_reader(io::Cursor::new(bytes), "input", session)?;
    recording.store.pool.room = Room {
        memory: 1 << 20,
        ..room
    };
    while recording.next_sample()?.is_some() {}
    assert_eq!(recording.session.stats.samples, SAMPLES);
    Ok(recording.session.stats.late_records)
}

#[test]
fn a_full_temporary_file_lets_the_older_half_go_on() {
    let with = |spilled| {
        late_records(Room {
            spilled,
            ..Room::default()
        })
        .unwrap()
    };
    assert!(with(16 << 20) == 0 && with(4 << 20) > 0);
}

#[test]
fn without_a_temporary_file_memory_serves_up_to_its_limit() {
    let temporary = || Err(io::Error::other("no space"));
    let with = |memory_without_disk| {
        late_records(Room {
            memory_without_disk,
            temporary,
            ..Room::default()
        })
    };
    assert_eq!(with(16 << 20).unwrap(), 0);
    assert_eq!(
        with(4 << 20).unwrap_err().to_string(),
        format!(
            "input: cannot write a temporary file in {} (TMPDIR): no space",
            std::env::temp_dir().display()
        )
    );
}
