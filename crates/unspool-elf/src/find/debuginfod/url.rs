//! A URL that keeps its password to itself.

use std::fmt;

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::percent_decode_str;

/// The user name and password are held apart from the text, so that no message can show them.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct Url {
    text: String,
    /// `user:password`, as it was written.
    credentials: Option<String>,
}

impl Url {
    /// As for curl, the scheme is `http` unless one is given.
    pub fn new(url: &str) -> Self {
        let (scheme, rest) = url.split_once("://").unwrap_or(("http", url));
        let scheme = scheme.to_ascii_lowercase();
        // People forget to escape a `/` in a password. What comes before it is then no host.
        let first = rest.split('/').next().unwrap_or_default();
        let port = first.rsplit_once(':').map(|(_, port)| port);
        let is_host = !first.contains('@') && port.is_none_or(|port| port.parse::<u16>().is_ok());
        let (credentials, rest) = match rest.rsplit_once('@') {
            Some((credentials, rest)) if !is_host => (Some(credentials.to_owned()), rest),
            _ => (None, rest),
        };
        Self {
            text: format!("{scheme}://{rest}"),
            credentials,
        }
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    pub fn scheme(&self) -> &str {
        self.text.split(':').next().unwrap_or_default()
    }

    /// The host, and the port if one is given.
    pub fn authority(&self) -> &str {
        self.text.split('/').nth(2).unwrap_or_default()
    }

    pub fn origin(&self) -> String {
        format!("{}://{}", self.scheme(), self.authority())
    }

    pub fn with_suffix(&self, path: &str) -> Self {
        Self {
            text: format!("{}{path}", self.text),
            credentials: self.credentials.clone(),
        }
    }

    /// Where a `Location` header leads. The password goes along only to the same server.
    pub fn redirected(&self, location: &str) -> Self {
        let folder = self.text.rsplit_once('/').map_or("", |(folder, _)| folder);
        let mut next = Self::new(&match location.split_once('/') {
            Some((scheme, _)) if scheme.ends_with(':') => location.to_owned(),
            Some(("", rest)) if rest.starts_with('/') => format!("{}:{location}", self.scheme()),
            Some(("", _)) => self.origin() + location,
            _ => format!("{folder}/{location}"),
        });
        if next.origin() == self.origin() {
            next.credentials = next.credentials.or(self.credentials.clone());
        }
        next
    }

    /// The value of an `Authorization` header.
    pub fn authorization(&self) -> Option<String> {
        let credentials = self.credentials.as_ref()?;
        let mut plain: Vec<u8> = percent_decode_str(credentials).collect();
        plain.extend((!credentials.contains(':')).then_some(b':'));
        Some(format!("Basic {}", BASE64_STANDARD.encode(plain)))
    }

    /// The origin with the password in it.
    pub fn revealed_origin(&self) -> String {
        match &self.credentials {
            Some(credentials) => format!("{}://{credentials}@{}", self.scheme(), self.authority()),
            None => self.origin(),
        }
    }
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl fmt::Debug for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_form_of_password_stays_in_the_text() {
        for (given, shown) in [
            ("https://me:word@host:1/a", "https://host:1/a"),
            ("me:wo@rd@host", "http://host"),
            ("http://me:wo/rd@host/a", "http://host/a"),
            ("http://token@host", "http://host"),
            ("http://host:1/a@b", "http://host:1/a@b"),
        ] {
            assert_eq!(Url::new(given).as_str(), shown);
        }
    }

    #[test]
    fn a_redirect_takes_the_password_only_to_the_same_server() {
        let url = Url::new("https://me:word@host/a/b");
        for (location, next, has_password) in [
            ("c", "https://host/a/c", true),
            ("/c", "https://host/c", true),
            ("//other/c", "https://other/c", false),
            ("http://host/c", "http://host/c", false),
        ] {
            let url = url.redirected(location);
            assert_eq!(url.as_str(), next);
            assert_eq!(url.authorization().is_some(), has_password);
        }
    }
}
