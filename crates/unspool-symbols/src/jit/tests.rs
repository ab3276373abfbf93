use proptest::prelude::*;

use super::JitMap;
use crate::text::testing::{seeded, text};

#[test]
fn every_spelling_of_a_map_gives_the_same_names() {
    for map in [
        "1000 10 JS:*größe 計算 a.js:1\n1010 8 b\n",
        "1000 10 JS:*größe 計算 a.js:1\r1010 8 b\r",
        "\u{feff}0x1000 0X10 JS:*größe 計算 a.js:1\r\n\r\nnot a line\r\n  0x1010\t8  b",
    ] {
        let map = JitMap::parse(map.as_bytes().to_vec());
        assert_eq!(
            text(map.lookup(0x100f)).unwrap(),
            "JS:*größe 計算 a.js:1+15"
        );
        assert_eq!(text(map.lookup(0x1010)).unwrap(), "b+0");
        assert_eq!((map.lookup(0xfff), map.lookup(0x1018)), (None, None));
    }
}

#[test]
fn a_file_over_the_limit_is_refused_unread() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len((512 << 20) + 1).unwrap();
    assert_eq!(
        JitMap::open(file.path()).err().unwrap().to_string(),
        "larger than 512 MiB"
    );
}

#[test]
fn utf_16_is_refused_and_a_long_name_is_cut() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let wide = "\u{feff}10 8 a\n".encode_utf16().flat_map(u16::to_le_bytes);
    std::fs::write(&file, Vec::from_iter(wide)).unwrap();
    assert!(
        JitMap::open(&file)
            .err()
            .unwrap()
            .to_string()
            .contains("UTF-16")
    );
    let map = JitMap::parse(format!("10 8 {}", "x".repeat(1 << 20)).into_bytes());
    assert_eq!(map.lookup(0x10).unwrap().name().len(), 256 << 10);
}

proptest! {
    #![proptest_config(seeded())]
    #[test]
    fn the_last_line_for_an_address_names_it(lines in prop::collection::vec((0..100u64, 0..30u64), 0..30)) {
        let file = lines.iter().enumerate().map(|(n, (start, size))| format!("{start:x} {size:x} f{n}\n"));
        let map = JitMap::parse(file.collect::<String>().into_bytes());
        for address in 0..140 {
            let last = lines.iter().rposition(|&(start, size)| (start..start + size).contains(&address));
            prop_assert_eq!(text(map.lookup(address)), last.map(|n| format!("f{n}+{}", address - lines[n].0)));
        }
    }
}

#[test]
fn past_the_limit_the_lowest_code_loses_its_names() {
    let map = JitMap::index(b"30 8 old\n20 8 b\n10 8 a\n30 8 new\n".to_vec().into(), 4);
    let names = [0x10, 0x20, 0x30].map(|address| map.lookup(address).map(|symbol| symbol.name()));
    assert_eq!(names, [None, Some(&b"b"[..]), Some(b"new")]);
}
