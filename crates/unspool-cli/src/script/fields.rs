//! `-F`, the choice of what is printed.

use unspool_perf::Event;

/// A set of fields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fields(u16);

#[derive(Clone, Copy, Debug)]
pub enum Field {
    Comm,
    Pid,
    Tid,
    Cpu,
    Time,
    Period,
    Event,
    Ip,
    Sym,
    Symoff,
    Dso,
    Dsoff,
    Srcline,
    Method,
    End,
}

const NAMES: [(&str, Field); 15] = [
    ("comm", Field::Comm),
    ("pid", Field::Pid),
    ("tid", Field::Tid),
    ("cpu", Field::Cpu),
    ("time", Field::Time),
    ("period", Field::Period),
    ("event", Field::Event),
    ("ip", Field::Ip),
    ("sym", Field::Sym),
    ("symoff", Field::Symoff),
    ("dso", Field::Dso),
    ("dsoff", Field::Dsoff),
    ("srcline", Field::Srcline),
    ("method", Field::Method),
    ("end", Field::End),
];

impl Fields {
    const HEADER: Self = Self::of(&[
        Field::Comm,
        Field::Tid,
        Field::Cpu,
        Field::Time,
        Field::Event,
    ]);
    const FRAME: Self = Self::of(&[Field::Ip, Field::Sym, Field::Symoff, Field::Dso]);

    const fn of(fields: &[Field]) -> Self {
        match fields {
            [first, rest @ ..] => Self(1 << *first as u16 | Self::of(rest).0),
            [] => Self(0),
        }
    }

    #[inline]
    pub fn has(self, field: Field) -> bool {
        self.0 & 1 << field as u16 != 0
    }

    pub fn shows_frames(self) -> bool {
        self.0
            & Self::of(&[
                Field::Ip,
                Field::Sym,
                Field::Dso,
                Field::Dsoff,
                Field::Srcline,
                Field::Method,
            ])
            .0
            != 0
    }
}

/// One `-F`: a list that replaces the defaults, or changes to them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Choice {
    replaces: bool,
    added: Fields,
    removed: Fields,
}

impl Choice {
    pub fn parse(list: &str) -> Result<Self, String> {
        let mut choice = Self::default();
        let mut changes = false;
        for word in list
            .split(',')
            .map(str::trim)
            .filter(|word| !word.is_empty())
        {
            let name = word.strip_prefix(['+', '-']).unwrap_or(word);
            let field = match NAMES.iter().find(|(known, _)| *known == name) {
                Some(&(_, field)) => Fields::of(&[field]),
                // Scripts that feed flame graphs ask for the tracepoint's payload, which is left out.
                None if name == "trace" => Fields::default(),
                None => {
                    return Err(format!(
                        "no field `{name}`; the fields are {}",
                        NAMES.map(|(name, _)| name).join(", ")
                    ));
                }
            };
            let (added, removed) = if word.starts_with('-') {
                (Fields(0), field)
            } else {
                (field, Fields(0))
            };
            choice = choice.then(Self {
                replaces: false,
                added,
                removed,
            });
            *if name == word {
                &mut choice.replaces
            } else {
                &mut changes
            } = true;
        }
        match (choice.replaces, changes) {
            (true, true) => {
                Err("a list of fields cannot be mixed with +field or -field".to_owned())
            }
            (false, false) => Err("no field is named".to_owned()),
            _ => Ok(choice),
        }
    }

    /// This choice followed by another.
    pub fn then(self, next: Self) -> Self {
        if next.replaces {
            return next;
        }
        Self {
            replaces: self.replaces,
            added: Fields(self.added.0 & !next.removed.0 | next.added.0),
            removed: Fields(self.removed.0 & !next.added.0 | next.removed.0),
        }
    }

    /// Whether a field was asked for by name.
    pub fn names(self, field: Field) -> bool {
        self.added.has(field)
    }

    /// The fields of a frame, which are the same for every event that shows any.
    pub fn for_frames(self) -> Fields {
        self.applied_to(Fields::FRAME)
    }

    /// perf shows a tracepoint with no period, and with no address unless it has a chain.
    pub fn for_event(self, event: &Event) -> Fields {
        let period = if event.is_tracepoint() {
            Fields(0)
        } else {
            Fields::of(&[Field::Period])
        };
        let has_frames =
            !event.is_tracepoint() || event.has_callchain() || self.added.shows_frames();
        self.applied_to(Fields(
            Fields::HEADER.0 | period.0 | if has_frames { Fields::FRAME.0 } else { 0 },
        ))
    }

    fn applied_to(self, defaults: Fields) -> Fields {
        Fields(if self.replaces { 0 } else { defaults.0 } & !self.removed.0 | self.added.0)
    }
}
