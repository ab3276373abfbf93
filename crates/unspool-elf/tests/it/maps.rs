//! The text of `/proc/PID/maps`.

use unspool_elf::{Binaries, Search, parse_maps};

const MAPS: &str = "\
55d0c0a00000-55d0c0a28000 r--p 00000000 fe:01 131 /opt/my app/программа
55d0c0a28000-55d0c0b00000 r-xp 00028000 fe:01 131                        /opt/my app/программа (deleted)
7f0000000000-7f0000001000 rwxp 00000000 00:00 0
7f0000001000-7f0000002000 rwxs 00000000 00:01 77 /dev/zero (deleted)
7f0000002000-7f0000003000 r-xp 00000000 00:01 78 /memfd:plugin (deleted)
7ffd00000000-7ffd00002000 r-xp 00000000 00:00 0                          [vdso]
ffffffffff600000-ffffffffff601000 --xp 00000000 00:00 0                  [vsyscall]
";

fn read(text: &str) -> Vec<(u64, u64, bool, bool, String)> {
    let entries = parse_maps(text.as_bytes()).map(|entry| {
        let path = String::from_utf8(entry.identity().path().to_vec()).unwrap();
        (
            entry.range().start,
            entry.file_offset(),
            entry.is_executable(),
            entry.identity().backing().is_file(),
            path,
        )
    });
    entries.collect()
}

#[test]
fn files_are_told_from_anonymous_memory() {
    let entries = read(MAPS);
    assert_eq!(
        entries[1],
        (
            0x55d0_c0a2_8000,
            0x28000,
            true,
            true,
            "/opt/my app/программа (deleted)".to_owned()
        )
    );
    assert_eq!(
        entries.iter().map(|entry| entry.3).collect::<Vec<_>>(),
        [true, true, false, false, true, true, false]
    );
    assert!(!entries[0].2);
}

#[test]
fn text_that_has_been_through_an_editor_reads_the_same() {
    for text in [
        MAPS.replace('\n', "\r\n"),
        MAPS.replace('\n', "\r"),
        MAPS.replace('\n', "\r") + "\n",
        MAPS.replace('\n', "\n\nRss:   4 kB\n"),
        MAPS.replace("55d0", "0x55d0"),
        format!("\u{feff}{}", MAPS.trim_end()),
    ] {
        assert_eq!(read(&text), read(MAPS));
    }
}

#[test]
fn saved_text_gives_an_address_space_of_binaries_and_generated_code() {
    let binaries = Binaries::new(Search::new());
    let space = binaries.address_space_from_maps(MAPS.as_bytes());
    let at = |address| {
        let found = binaries.locate(&space, address);
        space
            .lookup(address)
            .map(|_| found.map(|(binary, offset)| (binary.identity().path().to_vec(), offset)))
    };
    assert_eq!(at(0x55d0_c0a0_0010), None);
    assert_eq!(at(0x55d0_c0a2_8010).unwrap().unwrap().1, 0x28010);
    assert_eq!(at(0x7f00_0000_0010), Some(None));
    assert_eq!(at(0x7ffd_0000_0010), Some(Some((b"[vdso]".to_vec(), 0x10))));
}
