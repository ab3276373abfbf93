//! Our rows against gimli's, over the test program's own tables.

#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

extern crate std;

use gimli::{CfaRule, CieOrFde, RegisterRule, UnwindSection};
use object::{Object, ObjectSection};

use crate::rule::{Cfa, Recover, Rule};
use crate::sources::Scratch;
use crate::{Arch, CodeAddress, End, Module, Options};

#[test]
fn every_row_is_the_one_that_gimli_decodes() {
    let bytes = std::fs::read(std::env::current_exe().unwrap()).unwrap();
    let file = object::File::parse(&*bytes).unwrap();
    let section = |name| {
        file.section_by_name(name)
            .map(|it| (it.address(), it.data().unwrap()))
            .unwrap()
    };
    let ((address, eh_frame), (header_address, header)) =
        (section(".eh_frame"), section(".eh_frame_hdr"));
    let unindexed = || Module::builder(Arch::X86_64).eh_frame(address, eh_frame.to_vec());
    let modules = [
        unindexed().build(),
        unindexed()
            .eh_frame_hdr(header_address, header.to_vec())
            .build(),
    ];

    let theirs = gimli::EhFrame::new(eh_frame, gimli::LittleEndian);
    let bases = gimli::BaseAddresses::default().set_eh_frame(address);
    let (mut entries, mut context) = (theirs.entries(&bases), gimli::UnwindContext::new());
    let (mut scratch, mut compared) = (Scratch::new(&Options::new()), 0);
    while let Some(entry) = entries.next().unwrap() {
        let CieOrFde::Fde(partial) = entry else {
            continue;
        };
        let fde = partial.parse(gimli::EhFrame::cie_from_offset).unwrap();
        let mut rows = fde.rows(&theirs, &bases, &mut context).unwrap();
        while let Some(row) = rows.next_row().unwrap() {
            let (&CfaRule::RegisterAndOffset { register, offset }, true) =
                (row.cfa(), row.start_address() < row.end_address())
            else {
                continue;
            };
            for (module, pc) in modules
                .iter()
                .zip([row.start_address(), row.end_address() - 1])
            {
                let row_here = module
                    .image()
                    .row::<Rule>(&mut scratch, CodeAddress::Exact(pc));
                let rule = match row_here.unwrap().rule {
                    Err(End::Root)
                        if row.register(gimli::Register(16)) == Some(RegisterRule::Undefined) =>
                    {
                        continue;
                    }
                    rule => rule.unwrap(),
                };
                assert_eq!(
                    rule.cfa,
                    Cfa::Register {
                        register: register.0 as u8,
                        offset: offset as i32
                    }
                );
                let ours = rule.registers[..16].iter().chain([&rule.return_address]);
                for (number, &ours) in (0..).zip(ours) {
                    let expected = match row.register(gimli::Register(number)) {
                        // A slot below sp has been popped.
                        Some(RegisterRule::Offset(slot)) if register.0 == 7 && -slot > offset => {
                            Recover::Same
                        }
                        Some(RegisterRule::Offset(slot)) => Recover::AtCfa(slot as i32),
                        Some(RegisterRule::Undefined) => Recover::Undefined,
                        None | Some(RegisterRule::SameValue) => Recover::Same,
                        Some(_) => continue,
                    };
                    assert_eq!(ours, expected, "register {number} at {pc:#x}");
                }
                compared += 1;
            }
        }
    }
    assert!(compared > 10_000, "only {compared} rows");
}
