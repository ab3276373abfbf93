use super::*;
use crate::{CodeAddress, Method, ModuleHandle};

const TOP: u64 = 0x7000_0000;

/// A stitcher and one process, in which each function is known by one return address.
struct Bench(Stitcher, AddressSpace);

impl Bench {
    fn new() -> Self {
        let mut space = AddressSpace::new();
        space.map(0..TOP, 0, ModuleHandle::new());
        Self(Stitcher::new(), space)
    }

    /// Samples a stack, given from the root inwards, without its `hidden` outer frames.
    fn sample(&mut self, thread: u64, stack: &[u64], hidden: usize) -> (Vec<u64>, End) {
        let frame = |(&address, depth): (&u64, u64)| {
            Frame::at(CodeAddress::Return(address), TOP - 64 * depth, Method::Cfi)
        };
        let mut frames: Vec<Frame> = stack.iter().zip(1..).map(frame).skip(hidden).collect();
        frames.reverse();
        let end = if hidden == 0 {
            End::Root
        } else {
            End::SnapshotExhausted
        };
        let trace = Trace {
            frames: &frames,
            end,
            end_address: TOP - 64 * hidden as u64,
            wanted: None,
        };
        let trace = self.0.stitch(thread, &self.1, trace);
        assert!(
            trace.frames[frames.len()..]
                .iter()
                .all(|frame| frame.method() == Method::Stitched)
        );
        (
            trace.frames.iter().rev().map(Frame::address).collect(),
            trace.end,
        )
    }

    fn completes(&mut self, thread: u64, stack: &[u64], hidden: usize) -> bool {
        let found = self.sample(thread, stack, hidden);
        let cut = (stack[hidden..].to_vec(), End::SnapshotExhausted);
        assert!(
            found == cut || found == (stack.to_vec(), End::Root),
            "{found:?}"
        );
        found != cut
    }
}

#[test]
fn cut_stacks_build_on_each_other() {
    let mut bench = Bench::new();
    bench.sample(1, &[1, 2, 3], 0);
    assert!(bench.completes(1, &[1, 2, 3, 4, 5], 2));
    assert!(bench.completes(1, &[1, 2, 3, 4, 5, 6, 7], 4));
    assert!(!bench.completes(1, &[1, 2, 3, 4, 5, 6, 7, 8, 9], 7));
}

#[test]
fn an_old_link_needs_two_samples() {
    for times in [1, 2] {
        let mut bench = Bench::new();
        (0..times).for_each(|_| _ = bench.sample(1, &[1, 2, 3], 0));
        bench.sample(1, &[1, 9], 0);
        assert_eq!(bench.completes(1, &[1, 2, 3, 4], 2), times == 2);
    }
}

#[test]
fn candidates_that_disagree_are_refused() {
    let mut bench = Bench::new();
    for _ in 0..100 {
        bench.sample(1, &[1, 2, 3, 4, 5, 6], 0);
        bench.sample(1, &[1, 9, 3, 4, 5, 6], 0);
    }
    assert!(!bench.completes(1, &[1, 2, 3, 4, 5, 6], 2));
}

#[test]
fn a_steady_thread_follows_its_last_sample() {
    let mut bench = Bench::new();
    bench.sample(1, &[1, 9, 3], 0);
    bench.sample(1, &[1], 0);
    (0..20).for_each(|_| _ = bench.sample(1, &[1, 2, 3], 0));
    assert!(bench.completes(1, &[1, 2, 3, 4], 2));
    bench.sample(1, &[1], 0);
    assert!(!bench.completes(1, &[1, 9, 3, 4], 2));
}

#[test]
fn nothing_carries_over_to_another_thread_or_module() {
    let mut bench = Bench::new();
    for thread in [1, 1, 2, 2] {
        bench.sample(thread, &[1, 2, 3], 0);
    }
    assert!(!bench.completes(3, &[1, 2, 3, 4], 2));
    bench.0.forget(1);
    assert!(!bench.completes(1, &[1, 2, 3, 4], 2));
    assert!(bench.completes(2, &[1, 2, 3, 4], 2));
    bench.1.map(1..2, 0, ModuleHandle::new());
    assert!(!bench.completes(2, &[1, 2, 3, 4], 2));
}

#[test]
fn the_depth_limit_holds() {
    let mut bench = Bench::new();
    bench.0 = Stitcher::with_options(Options::new().max_depth(3));
    bench.sample(1, &[1, 2, 3], 0);
    assert_eq!(
        bench.sample(1, &[1, 2, 3, 4], 2),
        ([2, 3, 4].to_vec(), End::DepthLimit)
    );
}

#[test]
fn idle_threads_make_room_for_busy_ones() {
    let mut bench = Bench::new();
    bench.sample(0, &[1, 2, 3], 0);
    for thread in 1..MAX_REMEMBERED as u64 / 8 {
        bench.sample(thread, &[1, 2, 3], 0);
        assert!(bench.completes(0, &[1, 2, 3, 4], 2));
        assert!(bench.0.remembered < MAX_REMEMBERED + 100);
    }
    assert!(!bench.completes(1, &[1, 2, 3, 4], 2));
}
