//! Sequences of map operations, against a model that keeps one entry for each stretch of addresses.

use unspool::{AddressSpace, ModuleHandle};

use crate::dice::Dice;

/// Every range starts and ends at one of these, so what is mapped cannot change between two neighbours.
#[rustfmt::skip]
const EDGES: [u64; 16] = [
    0, 1, 2, 0x1000, 0x1001, 0x2000, 0x3000, 0x4000, 0x5000, 0xffff_ffff, 1 << 32, (1 << 63) - 1, 1 << 63,
    u64::MAX - 0x1000, u64::MAX - 1, u64::MAX,
];

const MAX_SPACES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
struct Stretch {
    /// The operation that made it: neighbours from one operation are one mapping.
    made_by: usize,
    /// The handle, and the file offset minus the address. `None` for generated code.
    file: Option<(usize, u64)>,
}

type Model = [Option<Stretch>; EDGES.len() - 1];

/// Maps, unmaps and forks as the bytes say, and after each step compares every address space with its model.
pub fn check_mappings(bytes: &[u8]) {
    let dice = &mut Dice::new(bytes);
    let handles: [ModuleHandle; 3] = std::array::from_fn(|_| ModuleHandle::new());
    let mut spaces: Vec<(AddressSpace, Model)> = vec![Default::default()];
    for made_by in 0.. {
        if dice.is_spent() {
            break;
        }
        let (which, from, to) = (
            dice.index(spaces.len()),
            dice.index(EDGES.len()),
            dice.index(EDGES.len()),
        );
        let (range, (space, model)) = (EDGES[from]..EDGES[to], &mut spaces[which]);
        let stretch = match dice.below(6) {
            0..3 => {
                let (handle, file_offset) = (dice.index(handles.len()), dice.pick(&EDGES));
                space.map(range, file_offset, handles[handle].clone());
                Some(Stretch {
                    made_by,
                    file: Some((handle, file_offset.wrapping_sub(EDGES[from]))),
                })
            }
            3 => {
                space.map_generated(range);
                Some(Stretch {
                    made_by,
                    file: None,
                })
            }
            4 => {
                space.unmap(range);
                None
            }
            _ => {
                spaces.insert(0, spaces[which].clone());
                spaces.truncate(MAX_SPACES);
                continue;
            }
        };
        model[from.min(to)..to].fill(stretch);
        for (space, model) in &spaces {
            compare(space, model, &handles);
        }
    }
}

fn compare(space: &AddressSpace, model: &Model, handles: &[ModuleHandle]) {
    let (mut ranges, mut first) = (Vec::new(), 0);
    for stretches in model.chunk_by(PartialEq::eq) {
        let range = EDGES[first]..EDGES[first + stretches.len()];
        first += stretches.len();
        for address in [
            range.start,
            range.start.midpoint(range.end - 1),
            range.end - 1,
        ] {
            let found = space.lookup(address).map(|mapping| {
                (
                    mapping.range(),
                    mapping
                        .module()
                        .map(|handle| (handle.id(), mapping.file_offset_of(address))),
                )
            });
            let expected = stretches[0].map(|stretch| {
                (
                    range.clone(),
                    stretch
                        .file
                        .map(|(handle, delta)| (handles[handle].id(), address.wrapping_add(delta))),
                )
            });
            assert_eq!(found, expected, "at {address:#x}");
        }
        ranges.extend(stretches[0].map(|_| range));
    }
    assert!(space.lookup(u64::MAX).is_none());
    assert_eq!(
        space
            .mappings()
            .map(|mapping| mapping.range())
            .collect::<Vec<_>>(),
        ranges
    );
}
