//! Generated code in core dumps and in `maps`.

use unspool::{Method, Unwinder};
use unspool_elf::{Backing, Binaries, CoreDump, Search, parse_maps};

use unspool_builders::gdb_jit::{DESCRIPTOR, ENTRY, INNER, OUTER, core_with, memory};

fn names(core: &CoreDump) -> [Option<&[u8]>; 2] {
    [INNER, OUTER + 7].map(|address| core.address_space().code_at(address)?.name())
}

#[test]
fn registered_objects_give_functions_and_their_names() {
    let core = core_with(memory());
    assert_eq!(names(&core), [Some(&b"inner"[..]), Some(b"outer")]);
    let mut unwinder = Unwinder::new();
    let caller = core.unwind(&mut unwinder, &core.threads()[0]).frames()[1];
    assert_eq!(
        (caller.address(), caller.method()),
        (OUTER + 3, Method::Code)
    );
}

#[test]
fn a_damaged_list_gives_what_it_holds() {
    for (address, word, is_read) in [
        (ENTRY, ENTRY, true),
        (ENTRY, u64::MAX, true),
        (ENTRY + 24, u64::MAX, false),
        (ENTRY + 16, 0, false),
        (DESCRIPTOR, 2, false),
    ] {
        let mut memory = memory();
        memory[address as usize..][..8].copy_from_slice(&word.to_le_bytes());
        assert_eq!(names(&core_with(memory))[0].is_some(), is_read);
    }
}

#[test]
fn a_file_with_no_name_holds_generated_code_unless_it_is_mapped_as_a_binary_is() {
    let maps = "1000-2000 r-xs 0 00:01 7 /memfd:doublemapper (deleted)
                2000-3000 rwxp 0 00:01 8 /dev/shm/code
                3000-4000 r-xp 0 00:00 0
                4000-5000 r-xp 0 08:01 9 /lib/upgraded.so (deleted)
                5000-6000 r-xs 0 08:01 10 /lib/shared.so
                6000-7000 r-xp 0 00:00 0 [uprobes]
                7000-8000 rwxp 0 00:00 0 [anon:v8]";
    use Backing::{Binary, Generated, Kernel, Nameless};
    let backings = parse_maps(maps.as_bytes()).map(|entry| entry.identity().backing());
    assert_eq!(
        backings.collect::<Vec<_>>(),
        [
            Generated, Generated, Generated, Nameless, Binary, Kernel, Generated
        ]
    );

    // One mapping at a time gives what the whole text does.
    let (binaries, mut space) = (Binaries::new(Search::new()), unspool::AddressSpace::new());
    for entry in parse_maps(maps.as_bytes()) {
        binaries.map(&mut space, entry.range(), 0, entry.identity().clone());
    }
    for space in [space, binaries.address_space_from_maps(maps.as_bytes())] {
        let has_module = space.mappings().map(|mapping| mapping.module().is_some());
        assert!(has_module.eq([false, false, false, true, true, false, false]));
    }
}
