//! Reads a request's keys, and turns its limits into claims.

use std::borrow::Cow;
use std::sync::Arc;

use http::{HeaderMap, header};
use percent_encoding::percent_decode;
use smallvec::SmallVec;

use super::jwt::Token;
use super::normalise::{self, split_segment};
use super::table::Test;
use super::{Client, CompiledLimit, Match, Rules, Target};
use crate::admission::{Claim, Refusal};
use crate::config::{Kind, MissingKey, Source};
use crate::limit::{Micros, Reason};

/// Stands for the key in `missing_key: shared`.
const NO_KEY: u64 = 1;

pub(crate) type Claims<'r> = SmallVec<[Claim<'r>; 3]>;
/// The fingerprint of each source that was read, by its index in the table.
pub(crate) type Seen = SmallVec<[(usize, Option<u64>); 2]>;

/// A request, as it was sent.
pub(crate) struct Facts<'a> {
    pub verb: &'a str,
    pub host: &'a str,
    pub query: &'a str,
    pub headers: &'a HeaderMap,
    pub client: Client,
    /// The time of day, for tokens.
    pub wall: Micros,
}

/// The source with this index in the table was sent twice, with different values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ambiguous(pub usize);

pub(crate) struct Reader<'r, 'a> {
    rules: &'r Rules,
    target: &'r Target,
    found: &'a Match<'a>,
    facts: &'a Facts<'a>,
    /// What is here already is not read again.
    pub seen: Seen,
    /// The tier, and whether it lists this client. If it is here already it is not looked up.
    pub tier: Option<(u8, bool)>,
    token: Option<Option<Arc<Token>>>,
}

type Value<'a> = Result<Option<Cow<'a, [u8]>>, ()>;

impl<'r, 'a> Reader<'r, 'a> {
    #[inline]
    pub fn new(rules: &'r Rules, found: &'a Match<'a>, facts: &'a Facts<'a>) -> Self {
        let target = &rules.targets[found.target];
        Self { rules, target, found, facts, seen: Seen::new(), tier: None, token: None }
    }

    /// Adds a claim on each limit that applies. Its tag is the index of its binding.
    #[inline]
    pub fn claims(&mut self, claims: &mut Claims<'r>) -> Result<(), Ambiguous> {
        (0..self.target.bindings.len() as u8).try_for_each(|tag| self.claim(tag, claims))
    }

    /// Adds the claim on one limit, if that applies.
    #[inline]
    pub fn claim(&mut self, tag: u8, claims: &mut Claims<'r>) -> Result<(), Ambiguous> {
        let limit = self.rules.limit(self.target, tag);
        let (tier, is_member) = self.tier()?;
        // At a throttle a preflight would take the turn of the very request that it asks about.
        let is_exempt = limit.spec.kind == Kind::Throttle && self.is_preflight()
            || !limit.unless.is_empty() && self.all_hold(&limit.unless)?;
        if is_exempt || limit.spec.amount(tier).is_none() || !self.all_hold(&limit.when)? {
            return Ok(());
        }
        let (mut key, mut refusal) = (None, None);
        for &source in &limit.key {
            let part = match (self.fingerprint(source)?, limit.spec.missing_key) {
                (Some(part), _) => part,
                (None, _)
                    if self.rules.sources[source].0.is_credential() && self.is_preflight() =>
                {
                    return Ok(());
                }
                (None, MissingKey::Skip) => return Ok(()),
                (None, MissingKey::Ip) => self.facts.client.fingerprint,
                (None, MissingKey::Shared) => NO_KEY,
                (None, MissingKey::Reject) => {
                    refusal = Some(Refusal::outright(Reason::MissingKey));
                    NO_KEY
                }
            };
            key = Some(self.rules.fingerprinter.join(key, part));
        }
        let cost = self.target.bindings[usize::from(tag)].applied.cost;
        claims.push(Claim {
            tag,
            tier,
            listed: is_member && limit.favours_members,
            address: self.facts.client.fingerprint,
            client: self.turn_taker(limit)?,
            refusal,
            ..Claim::new(&limit.kept.limit, key.unwrap_or(0), cost)
        });
        Ok(())
    }

    /// Reads the sources that deciding did not need, so that a log has all that a replay may.
    pub fn read_remaining(&mut self) {
        for tag in 0..self.target.bindings.len() as u8 {
            self.rules
                .limit(self.target, tag)
                .sources()
                .for_each(|source| _ = self.fingerprint(source));
        }
    }

    fn turn_taker(&mut self, limit: &CompiledLimit) -> Result<u64, Ambiguous> {
        let (address, mut client) = (self.facts.client.fingerprint, None);
        for &source in &limit.fair_by {
            client = Some(
                self.rules.fingerprinter.join(client, self.fingerprint(source)?.unwrap_or(address)),
            );
        }
        Ok(client.unwrap_or(address))
    }

    #[inline]
    pub fn tier(&mut self) -> Result<(u8, bool), Ambiguous> {
        let Some(tiers) = &self.rules.tiers else { return Ok((0, false)) };
        if let Some(tier) = self.tier {
            return Ok(tier);
        }
        let found =
            self.fingerprint(tiers.by)?.and_then(|value| tiers.find(value, self.facts.client.ip));
        Ok(*self.tier.insert((found.unwrap_or(tiers.last), found.is_some() && tiers.has_members)))
    }

    #[inline]
    fn all_hold(&mut self, tests: &[Test]) -> Result<bool, Ambiguous> {
        for test in tests {
            let holds = crate::config::Network::any_contains(&test.networks, self.facts.client.ip)
                || self
                    .fingerprint(test.source)?
                    .is_some_and(|value| test.fingerprints.contains(&value));
            if !holds {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn is_preflight(&self) -> bool {
        is_preflight(self.facts.verb, self.facts.headers)
    }

    fn fingerprint(&mut self, index: usize) -> Result<Option<u64>, Ambiguous> {
        let (rules, source) = (self.rules, &self.rules.sources[index].0);
        if let Some(&(_, known)) = self.seen.iter().find(|seen| seen.0 == index) {
            return Ok(known);
        }
        match source {
            Source::Ip => return Ok(Some(self.facts.client.fingerprint)),
            Source::Tier => _ = self.tier()?,
            Source::Jwt(_) if self.token.is_none() => {
                let text = self.value(&Source::Bearer).map_err(|()| Ambiguous(index))?;
                self.token =
                    Some(text.zip(rules.verifier.as_ref()).and_then(|(text, verifier)| {
                        verifier.verify(&text, rules.fingerprinter.value(&text), self.facts.wall)
                    }));
            }
            _ => {}
        }
        let value = self.value(source).map_err(|()| Ambiguous(index))?;
        let fingerprint =
            value.filter(|value| !value.is_empty()).map(|value| rules.fingerprinter.value(&value));
        self.seen.push((index, fingerprint));
        Ok(fingerprint)
    }

    /// An error means that it was sent twice, with different values.
    #[inline]
    fn value(&self, source: &Source) -> Value<'_> {
        let Facts { verb, host, query, headers, .. } = *self.facts;
        let lines = |name| headers.get_all(name).into_iter().map(|line| line.as_bytes());
        let text = |text: &'_ str| Some(Cow::Owned(text.as_bytes().to_vec()));
        Ok(match source {
            Source::Header(name) => sole(lines(name).map(Cow::Borrowed))?,
            Source::Bearer => sole(lines(&header::AUTHORIZATION).map(|line| bearer(line).into()))?,
            Source::Query(name) => {
                let pairs = form_urlencoded::parse(query.as_bytes()).filter(|pair| pair.0 == *name);
                sole(pairs.map(|pair| pair.1.into_owned().into_bytes().into()))?
            }
            Source::Cookie(name) => {
                let pairs =
                    lines(&header::COOKIE).flat_map(|line| line.split(|&byte| byte == b';'));
                sole(pairs.filter_map(|pair| cookie(pair, name)))?
            }
            Source::Param(name) => self.param(name).map(Cow::Borrowed),
            Source::Jwt(name) => {
                let verified =
                    self.rules.verifier.as_ref().zip(self.token.as_ref().and_then(Option::as_ref));
                verified
                    .and_then(|(verifier, token)| verifier.claim(token, name))
                    .map(|c| c.as_bytes().into())
            }
            Source::Host => text(&normalise::host(host)),
            Source::Path if self.found.path.is_empty() => Some(b"/".into()),
            Source::Path => Some(Cow::Borrowed(&self.found.path)),
            Source::Verb => Some(verb.to_ascii_uppercase().into_bytes().into()),
            Source::Service => Some(self.target.place.service.as_bytes().into()),
            // A service's other requests count as one method, not as a missing key.
            Source::Method if self.target.place.method.is_empty() => Some(b"*".into()),
            Source::Method => Some(self.target.place.method.as_bytes().into()),
            Source::Tier => self.tier.map(|(tier, _)| {
                self.rules.config.tier_names()[usize::from(tier)].as_bytes().into()
            }),
            Source::Ip => None,
        })
    }

    fn param(&self, name: &str) -> Option<&[u8]> {
        let route = &self.rules.method(self.target).routes[self.found.route?];
        let (position, takes_rest) = route.param(name)?;
        let path =
            (0..position).try_fold(&*self.found.path, |path, _| Some(split_segment(path)?.1))?;
        if takes_rest { path.get(1..) } else { Some(split_segment(path)?.0) }
    }
}

/// Whether a browser sent this to ask if it may send another request.
pub(crate) fn is_preflight(verb: &str, headers: &HeaderMap) -> bool {
    verb == "OPTIONS"
        && headers.contains_key(header::ORIGIN)
        && headers.contains_key(header::ACCESS_CONTROL_REQUEST_METHOD)
}

/// The one value that all of `values` have.
#[inline]
fn sole<'a>(mut values: impl Iterator<Item = Cow<'a, [u8]>>) -> Value<'a> {
    let first = values.next();
    if values.all(|other| Some(other) == first) { Ok(first) } else { Err(()) }
}

/// The token of an `Authorization` header. Empty for any other scheme.
pub(crate) fn bearer(authorization: &[u8]) -> &[u8] {
    match authorization.split_at_checked("bearer ".len()) {
        Some((scheme, token)) if scheme.trim_ascii_end().eq_ignore_ascii_case(b"bearer") => {
            token.trim_ascii()
        }
        _ => b"",
    }
}

/// Servers drop quotes and decode escapes, so those must not make a new key.
fn cookie<'a>(pair: &'a [u8], name: &str) -> Option<Cow<'a, [u8]>> {
    let value = pair
        .trim_ascii()
        .strip_prefix(name.as_bytes())?
        .trim_ascii()
        .strip_prefix(b"=")?
        .trim_ascii();
    let unquoted = value.strip_prefix(b"\"").and_then(|value| value.strip_suffix(b"\""));
    Some(percent_decode(unquoted.unwrap_or(value)).into())
}
