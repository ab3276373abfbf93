//! What a function's name says about its place in a stack.

use unspool::Role;

use super::symbols::{Binding, name_at};

/// How much of a name is read. Only a local symbol can be a fragment, which its name's end tells;
/// every other role is told by the first bytes.
const LOCAL_WINDOW: usize = 4096;
const GLOBAL_WINDOW: usize = 40;

/// The role of the function whose name `strings` begins with.
pub(super) fn role_of(strings: &[u8], binding: Binding) -> Role {
    // Most of a large binary's names are mangled C++ or Rust, which has no role but in a fragment.
    if binding != Binding::Local && matches!(strings, [b'_', b'Z', b'N', ..] | [b'_', b'R', ..]) {
        return Role::Ordinary;
    }
    let window = if binding == Binding::Local {
        LOCAL_WINDOW
    } else {
        GLOBAL_WINDOW
    };
    let name = name_at(&strings[..strings.len().min(window)]);
    if let Some(name) = name.strip_prefix(b"runtime.") {
        return go_role(name.strip_suffix(b".abi0").unwrap_or(name));
    }
    if binding == Binding::Local && is_cold_part(name) {
        return Role::Fragment;
    }
    match name {
        // The entries of programs, and of glibc's and musl's loaders.
        b"_start" | b"_dl_start_user" | b"_dlstart" => Role::Root,
        // What a function that `makecontext` started returns into, in glibc's ports.
        b"__start_context" | b"__startcontext" => Role::Root,
        b"abort"
        | b"exit"
        | b"_exit"
        | b"_Exit"
        | b"quick_exit"
        | b"pthread_exit"
        | b"thrd_exit"
        | b"err"
        | b"errx"
        | b"verr"
        | b"verrx"
        | b"__libc_start_main"
        | b"__stack_chk_fail"
        | b"__stack_chk_fail_local"
        | b"__fortify_fail"
        | b"__chk_fail"
        | b"__assert_fail"
        | b"__assert_perror_fail"
        | b"longjmp"
        | b"_longjmp"
        | b"siglongjmp"
        | b"__longjmp_chk"
        | b"_Unwind_Resume"
        | b"__cxa_throw"
        | b"__cxa_rethrow"
        | b"__cxa_bad_cast"
        | b"__cxa_bad_typeid"
        | b"__cxa_call_unexpected"
        | b"__cxa_throw_bad_array_new_length"
        | b"_ZSt9terminatev" => Role::NoReturn,
        _ if is_std_throw(name) => Role::NoReturn,
        _ => Role::Ordinary,
    }
}

/// The roots are those that Go's assembly flags `TOPFRAME`; the switches load sp from a goroutine.
fn go_role(name: &[u8]) -> Role {
    match name {
        b"goexit" | b"mstart" | b"rt0_go" => Role::Root,
        b"systemstack"
        | b"mcall"
        | b"morestack"
        | b"asmcgocall"
        | b"cgocallback"
        | b"nanotime1"
        | b"walltime"
        | b"walltime1"
        | b"vgetrandom1"
        | b"switchToCrashStack0"
        | b"clone" => Role::StackSwitch,
        _ => Role::Ordinary,
    }
}

/// `f.cold` or `f.cold.1`: code that a compiler moved out of `f`, which jumps there.
fn is_cold_part(name: &[u8]) -> bool {
    let digits = name
        .iter()
        .rev()
        .take_while(|byte| byte.is_ascii_digit())
        .count();
    name.ends_with(b".cold") || digits > 0 && name[..name.len() - digits].ends_with(b".cold.")
}

/// libstdc++'s `std::__throw_length_error` and its kin.
fn is_std_throw(name: &[u8]) -> bool {
    name.starts_with(b"_ZSt")
        && name
            .get(6..)
            .is_some_and(|rest| rest.starts_with(b"__throw_"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_role_needs_the_whole_name() {
        for (name, role) in [
            ("_start", Role::Root),
            ("_start_c", Role::Ordinary),
            ("runtime.mstart.abi0", Role::Root),
            ("runtime.mstart0", Role::Ordinary),
            ("runtime.systemstack", Role::StackSwitch),
            ("parse.cold", Role::Fragment),
            ("parse.part.0.cold.12", Role::Fragment),
            ("parse.colder", Role::Ordinary),
            ("__cxa_throw_bad_array_new_length", Role::NoReturn),
            ("_ZSt20__throw_length_errorPKc", Role::NoReturn),
            ("exit_handler", Role::Ordinary),
        ] {
            assert_eq!(
                role_of(format!("{name}\0next").as_bytes(), Binding::Local),
                role,
                "{name}"
            );
        }
    }
}
