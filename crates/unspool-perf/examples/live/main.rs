//! A profiler that needs no perf tool and writes nothing to disk. `live COMMAND [ARGUMENT]...`
//! runs the command, then prints the user stacks of it and its children, folded.

#[cfg(target_os = "linux")]
mod profiler;

#[cfg(target_os = "linux")]
fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args_os().skip(1);
    let program = arguments
        .next()
        .ok_or("usage: live COMMAND [ARGUMENT]...")?;
    for (stack, count) in profiler::profile(std::process::Command::new(program).args(arguments))? {
        println!("{stack} {count}");
    }
    Ok(())
}

#[cfg(not(target_os = "linux"))]
fn main() {
    eprintln!("Only Linux has perf_event_open.");
}
