//! What the core's types promise beyond their signatures.

use unspool::{
    AddressSpace, Arch, CallChecker, CodeAddress, Frame, Method, Module, ModuleHandle, Registers,
    Stitcher, Trace, Unwinder,
};

const fn crosses_threads<T: Send + Sync>() {}

const _: () = {
    crosses_threads::<(Module, ModuleHandle, AddressSpace, Registers)>();
    crosses_threads::<(Unwinder, Stitcher, CallChecker, Trace)>();
};

#[test]
fn a_frame_keeps_its_method_and_its_kind_of_address() {
    for &method in Method::ALL {
        for address in [CodeAddress::Exact(0x10), CodeAddress::Return(0x10)] {
            let frame = Frame::new(address, method);
            assert_eq!((frame.code_address(), frame.method()), (address, method));
        }
    }
}

#[test]
fn each_architecture_has_its_own_name_and_word() {
    let named = Arch::ALL
        .iter()
        .map(|arch| (Arch::from_name(arch.name()), arch.word_size()));
    let expected = Arch::ALL.iter().copied().map(Some).zip([8, 4, 8, 4, 8]);
    assert_eq!(named.collect::<Vec<_>>(), expected.collect::<Vec<_>>());
}
