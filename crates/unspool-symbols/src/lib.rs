//! Names, inlined calls and source lines for unspool's frames.
