//! The program that `benches/size` measures. The optimiser knows nothing of its input.

use std::hint::black_box;

#[cfg(feature = "unspool")]
fn walk(bytes: &[u8], address: u64) -> usize {
    use unspool::{AddressSpace, Arch, Module, Registers, Snapshot, Unwinder};
    let module = Module::builder(Arch::X86_64).code(address, bytes.to_vec());
    let module = module.eh_frame(address, bytes.to_vec());
    let module = module.eh_frame_hdr(address, bytes.to_vec()).build();
    let mut space = AddressSpace::new();
    space.map(0..address, 0, module.into());
    let registers = Registers::new(Arch::X86_64, address, address);
    let (mut unwinder, snapshot) = (Unwinder::new(), Snapshot::new(address, bytes));
    black_box(unwinder.unwind(&space, &registers, snapshot).frames()).len()
}

#[cfg(feature = "framehop")]
fn walk(bytes: &[u8], address: u64) -> usize {
    use framehop::x86_64::{CacheX86_64, UnwindRegsX86_64, UnwinderX86_64};
    use framehop::{ExplicitModuleSectionInfo, Module, Unwinder};
    let sections = black_box(ExplicitModuleSectionInfo::<Vec<u8>>::default());
    let (mut unwinder, mut cache) = (UnwinderX86_64::new(), CacheX86_64::new());
    unwinder.add_module(Module::new(String::new(), 0..address, 0, sections));
    let mut read = |at: u64| bytes.get(at as usize).map(|&it| it.into()).ok_or(());
    let registers = UnwindRegsX86_64::new(address, address, address);
    let mut frames = unwinder.iter_frames(address, registers, &mut cache, &mut read);
    std::iter::from_fn(|| black_box(frames.next().ok()?)).count()
}

#[cfg(not(any(feature = "unspool", feature = "framehop")))]
fn walk(bytes: &[u8], _: u64) -> usize {
    bytes.len()
}

fn main() {
    println!("{}", walk(black_box(&[]), black_box(0)));
}
