use proptest::prelude::*;

use super::{Kallsyms, KernelSymbol};
use crate::text::testing::{self, seeded};

const TEXT: u64 = 0xffff_ffff_8100_0000;
const MODULES: u64 = 0xffff_ffff_c000_0000;
const SMALL: &str = "\
0000000000000000 A fixed_percpu_data
ffffffff81000000 T _text
ffffffff81000000 T startup_64
ffffffff81000040 t $x
ffffffff81000080 W schedule
ffffffff81000100 D jiffies
ffffffff81000200 T last
ffffffffc0000100 t second\t[ext4]
ffffffffc0000000 t first\t[ext4]
";

fn text(found: Option<KernelSymbol<'_>>) -> Option<String> {
    testing::text(found.map(|found| found.symbol))
}

fn parse(text: &str) -> Kallsyms {
    Kallsyms::parse(text.as_bytes().to_vec())
}

#[test]
fn every_spelling_gives_perfs_names() {
    let odd = format!(
        "\u{feff}{}",
        SMALL
            .replace("ffffffff", "0xffffffff")
            .replace('\n', "\r\n\r\n")
            .replace('\t', " ")
    );
    for symbols in [
        parse(SMALL),
        parse(&odd),
        parse(&SMALL.replace('\n', "\r")),
        parse(SMALL.trim_end()),
    ] {
        assert_eq!(text(symbols.lookup(TEXT + 0x41)).unwrap(), "startup_64+65");
        assert_eq!(text(symbols.lookup(TEXT + 0x80)).unwrap(), "schedule+0");
        assert_eq!(text(symbols.lookup(MODULES + 8)).unwrap(), "first+8");
        assert_eq!(symbols.lookup(MODULES).unwrap().module.unwrap(), b"[ext4]");
        for unnamed in [8, TEXT - 1, TEXT + 0x108, TEXT + 0x2000, MODULES + 0x2000] {
            assert_eq!(symbols.lookup(unnamed), None, "{unnamed:x}");
        }
    }
}

#[test]
fn symbols_of_another_boot_move_and_lose_their_modules() {
    let mut symbols = parse(SMALL);
    assert!(!symbols.relocate("text", TEXT));
    assert!(symbols.relocate("_text", TEXT + 0x20_0000));
    assert_eq!(
        text(symbols.lookup(TEXT + 0x20_0084)).unwrap(),
        "schedule+4"
    );
    assert_eq!(
        (symbols.lookup(MODULES), symbols.lookup(MODULES + 0x20_0000)),
        (None, None)
    );
    assert!(!parse("0000000000000000 T _text\n").relocate("_text", TEXT));
}

#[test]
#[cfg(feature = "perf")]
fn a_foreign_kernel_is_named_from_the_cache_or_not_at_all() {
    use std::fs;
    use unspool_elf::{BuildId, Search};

    let cache = tempfile::tempdir().unwrap();
    let search = Search::new().buildid_dir(cache.path());
    let kernel = super::search::KernelSearch {
        path: None,
        build_id: Some(&BuildId::new(&[0xab; 20])),
        release: Some("0.1-foreign"),
        reference: Some(("_text", TEXT + 0x1000)),
    };
    let attempts = kernel.find(&search).err().unwrap();
    assert_eq!(
        attempts
            .iter()
            .map(|attempt| attempt.place())
            .collect::<Vec<_>>(),
        ["the build-id cache", "/proc/kallsyms"]
    );

    let entry = cache.path().join(".build-id/ab").join("ab".repeat(19));
    fs::create_dir_all(&entry).unwrap();
    fs::write(entry.join("kallsyms"), SMALL).unwrap();
    assert_eq!(
        text(kernel.find(&search).unwrap().lookup(TEXT + 0x1080)).unwrap(),
        "schedule+0"
    );
}

#[test]
fn a_file_over_the_limit_is_refused_unread() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len((64 << 20) + 1).unwrap();
    assert_eq!(
        Kallsyms::open(file.path(), None).err().unwrap().to_string(),
        "larger than 64 MiB"
    );
}

#[test]
fn a_copied_file_survives_its_truncation() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, SMALL.repeat(400)).unwrap();
    let copying = unspool_elf::Search::new().copy_files(true);
    let all = [Some(&copying), None].map(|search| Kallsyms::open(file.path(), search).unwrap());
    file.as_file().set_len(0).unwrap();
    for symbols in all {
        assert_eq!(text(symbols.lookup(TEXT + 0x80)).unwrap(), "schedule+0");
    }
}

proptest! {
    #![proptest_config(seeded())]
    /// Large enough to be searched in place, or, once reversed, to be found out of order.
    #[test]
    fn a_large_file_gives_the_nearest_symbol_below(
        gaps in prop::collection::vec(0..40u64, 50),
        modules in 0..3000u64,
        end in "\r?\n\n?",
        reversed: bool,
    ) {
        let mut address = TEXT;
        let own = gaps.iter().cycle().take(7000).map(|gap| { address += gap; (address, "") });
        let mut all: Vec<_> = own.chain((0..modules).map(|n| (MODULES + n * 7919 % modules * 16, "\t[m]"))).collect();
        if reversed {
            all.reverse();
        }
        let lines = all.iter().enumerate().map(|(n, (address, module))| format!("{address:x} t f{n}{module}{end}"));
        let symbols = parse(&lines.collect::<String>());
        for wanted in all.iter().step_by(97).chain(all.last()).flat_map(|&(address, _)| [address, address + 5]) {
            let nearest = all.iter().enumerate().filter(|(_, line)| line.0 <= wanted).max_by_key(|(_, line)| line.0);
            prop_assert_eq!(text(symbols.lookup(wanted)), nearest.map(|(n, line)| format!("f{n}+{}", wanted - line.0)));
        }
    }
}

#[test]
fn the_reference_symbol_is_sought_among_its_first_4096_mentions() {
    let after =
        |damaged| parse(&("ffff=fff T _text\n".repeat(damaged) + SMALL)).relocate("_text", TEXT);
    assert!(after(4000));
    assert!(!after(100_000));
}
