//! Raw bytes as `.eh_frame`, `.eh_frame_hdr` and `.debug_frame`.

#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    unspool_synthetic::check_tables(bytes);
});
