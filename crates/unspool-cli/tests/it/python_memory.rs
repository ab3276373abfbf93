//! The reader of CPython's memory, in states that a running interpreter is in for a few instructions, or never.

use unspool_builders::python::{Image, layout};
use unspool_python::Reader;

const CALLS: &[&[&str]] = &[&["a", "b"], &["c"]];

fn changed(minor: u32, change: impl Fn(&mut Image)) -> String {
    let mut image = Image::new(layout(minor), CALLS);
    change(&mut image);
    image.stack(&mut Reader::new())
}

#[test]
fn each_function_lies_under_the_call_of_the_evaluator_that_runs_it() {
    for minor in 11..=13 {
        assert_eq!(changed(minor, |_| {}), "a:11 b:11 | c:11 | |", "{minor}");
    }
    let image = Image::new(layout(10), &[&["a"], &["b"]]);
    assert_eq!(image.stack(&mut Reader::new()), "a:11 | b:11 | |");
}

#[test]
fn a_frame_that_is_half_built_or_has_no_code_is_left_out_and_the_stack_says_so() {
    let changes: [fn(&mut Image); 3] = [
        |it| it.set(it.frames[0].1, it.layout.code_first_traceable, 4),
        |it| it.set(it.frames[0].1, it.layout.object_size - 8, 0x8000),
        // The instruction is still that of the last function that had this frame.
        |it| it.set(it.frames[0].0, it.layout.frame_code, it.frames[2].1),
    ];
    for (minor, change) in (11..=13).flat_map(|minor| changes.map(|it| (minor, it))) {
        assert_eq!(changed(minor, change), "? b:11 | c:11 | |", "{minor}");
    }
}

#[test]
fn a_frame_that_has_been_popped_is_left_out() {
    let pop = |it: &mut Image| {
        it.set(it.state, it.layout.thread_stack_top, it.frames[0].0);
        it.set(it.state, it.layout.thread_stack_top + 8, u64::MAX);
    };
    assert_eq!(changed(11, pop), "? b:11 | c:11 | |");
}

#[test]
fn frames_that_do_not_lead_to_their_record_are_left_out() {
    let circle = |it: &mut Image| it.set(it.frames[1].0, it.layout.frame_previous, it.frames[0].0);
    assert_eq!(changed(12, circle), "? | c:11 | |");
    assert_eq!(changed(13, circle), "? | ? | |");
}

#[test]
fn a_generator_that_has_been_unlinked_is_not_taken_for_the_outermost_frame() {
    let mut image = Image::new(layout(12), &[&["generator", "caller"]]);
    image.set(image.frames[0].0, image.layout.frame_previous, 0);
    assert_eq!(image.stack(&mut Reader::new()), "? | |");
}

#[test]
fn python_3_10_is_paired_from_the_outside_while_its_two_lists_differ() {
    let mut image = Image::new(layout(10), &[&["a"], &["b"]]);
    image.set(image.state, image.layout.thread_frame, image.frames[1].0);
    assert_eq!(image.stack(&mut Reader::new()), "? | b:11 | |");
}

#[test]
fn a_code_object_at_an_address_that_is_used_again_has_its_own_name() {
    let mut reader = Reader::new();
    for name in ["old", "new"] {
        let stack = Image::new(layout(11), &[&[name]]).stack(&mut reader);
        assert_eq!(stack, format!("{name}:11 | |"));
    }
}

#[test]
fn damaged_memory_costs_no_native_frame() {
    let mut random = fastrand::Rng::with_seed(1);
    for minor in (10..=13).cycle().take(2000) {
        let mut image = Image::new(layout(minor), CALLS);
        let words: Vec<_> = (0..image.bytes.len())
            .step_by(8)
            .filter(|&at| image.bytes[at..at + 8] != [0; 8])
            .collect();
        for _ in 0..3 {
            let [from, to] = [(); 2].map(|()| words[random.usize(..words.len())]);
            image.bytes.copy_within(from..from + 8, to);
        }
        assert_eq!(image.stack(&mut Reader::new()).matches('|').count(), 3);
    }
}
