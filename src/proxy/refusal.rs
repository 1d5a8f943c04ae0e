//! The answer to a request that a limit refuses.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode, Uri, header,
};
use hyper::body::Incoming;

use super::admit::Decision;
use super::exchange::Exchange;
use super::fault::{self, GrpcCode};
use crate::admission::Claim;
use crate::config::{self, Placeholders, list};
use crate::limit::{Fit, MILLISECOND, Micros, Reason, SECOND};
use crate::observe::Outcome;
use crate::pace::LeadingEdge;

static GRPC_PUSHBACK: HeaderName = HeaderName::from_static("grpc-retry-pushback-ms");
/// How long one line of the log stands for a limit's refusals.
const LOG_INTERVAL: Duration = Duration::from_secs(1);

/// Answers refused requests from Rust. Register one with [`crate::Builder::handler`].
///
/// It runs on the thread that serves requests, so it must not block.
pub trait RejectedHandler: Send + Sync + 'static {
    /// The response to send. The proxy adds `Retry-After`, unless it is there, and the
    /// RateLimit headers.
    fn respond(&self, rejection: &Rejection<'_>) -> Response<Bytes>;
}

impl<F: Fn(&Rejection<'_>) -> Response<Bytes> + Send + Sync + 'static> RejectedHandler for F {
    fn respond(&self, rejection: &Rejection<'_>) -> Response<Bytes> {
        self(rejection)
    }
}

/// Handlers written in Rust, by name.
pub(crate) type Handlers = Vec<(String, Arc<dyn RejectedHandler>)>;

/// A refused request, and why it was refused.
#[non_exhaustive]
pub struct Rejection<'a> {
    /// The service that it matched.
    pub service: &'a str,
    /// The method that it matched, or nothing.
    pub method: &'a str,
    /// The limit that keeps it out longest.
    pub limit: &'a str,
    /// The status that the default handler would give.
    pub status: StatusCode,
    /// When to try again. None where waiting cannot help.
    pub retry_after: Option<Duration>,
    /// The request's verb.
    pub verb: &'a Method,
    /// The request's target.
    pub uri: &'a Uri,
    /// The request's headers.
    pub headers: &'a HeaderMap,
}

/// What a request's refusals come to.
#[derive(Clone, Copy)]
struct Verdict {
    /// The claim that keeps it out longest.
    pub tag: u8,
    pub reason: Reason,
    pub retry_after: Option<Micros>,
}

impl Verdict {
    pub fn of(claims: &[Claim<'_>]) -> Option<Self> {
        let blockers = claims.iter().rev().filter_map(|claim| Some((claim.tag, claim.blocker()?)));
        let (tag, refusal) =
            blockers.max_by_key(|(_, r)| (r.reason == Reason::MissingKey, r.severity()))?;
        let retry_after = match refusal.fit {
            Fit::After(wait) => Some(wait),
            // No clock tells when a slot is freed: this is a hint.
            Fit::Now | Fit::OnRelease => Some(SECOND),
            Fit::Never => None,
        };
        Some(Self { tag, reason: refusal.reason, retry_after })
    }
}

pub(super) fn status(limit: &config::Limit, reason: Reason) -> StatusCode {
    match reason {
        Reason::MissingKey => StatusCode::BAD_REQUEST,
        Reason::Replaced => StatusCode::CONFLICT,
        Reason::TooManyKeys | Reason::StoreDown | Reason::Shutdown => {
            StatusCode::SERVICE_UNAVAILABLE
        }
        // The service is full, through no fault of this client.
        _ if limit.kind.is_concurrency() && limit.key.is_empty() => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::TOO_MANY_REQUESTS,
    }
}

fn detail(limit: &config::Limit, reason: Reason) -> String {
    let name = &limit.name;
    match reason {
        Reason::Spent => format!("The {} limit '{name}' is reached.", limit.kind.name()),
        Reason::QueueFull => format!("The queue for the limit '{name}' is full."),
        Reason::WaitTimeout => format!("The wait for the limit '{name}' ran out."),
        Reason::Replaced => {
            format!("A newer request took this one's place at the throttle '{name}'.")
        }
        Reason::MissingKey => format!("The limit '{name}' needs {}.", list(&limit.key, " and ")),
        Reason::TooManyKeys => format!("The limit '{name}' has no room to count a new client."),
        Reason::StoreDown => format!("The limit '{name}' cannot be checked at the moment."),
        Reason::Shutdown => "The proxy is shutting down.".into(),
    }
}

/// The default body. `violated` names every limit that refuses.
pub(super) fn problem_body(limit: &config::Limit, reason: Reason, violated: &[&str]) -> Bytes {
    let status = status(limit, reason);
    let kind = match status {
        StatusCode::TOO_MANY_REQUESTS => {
            "https://iana.org/assignments/http-problem-types#quota-exceeded"
        }
        StatusCode::SERVICE_UNAVAILABLE => {
            "https://iana.org/assignments/http-problem-types#temporary-reduced-capacity"
        }
        _ => "about:blank",
    };
    let body = serde_json::json!({
        "type": kind,
        "title": status.canonical_reason(),
        "status": status.as_u16(),
        "detail": detail(limit, reason),
        "violated-policies": violated,
    });
    format!("{body}\n").into()
}

/// Counts the refusal, and answers it as its limit's handler says.
pub(super) fn refuse(
    exchange: &mut Exchange,
    claims: &[Claim<'_>],
    request: &Request<Incoming>,
) -> Decision {
    exchange.note_claims(claims);
    let view = std::rc::Rc::clone(&exchange.view);
    let (plan, rules) = (&view.plan, &view.plan.rules);
    let (Some(target), Some(verdict)) = (exchange.target, Verdict::of(claims)) else {
        return Decision::Fault(crate::rules::Unmatched::NoService.into());
    };
    let Verdict { tag, reason, retry_after } = verdict;
    let target = &rules.targets[target];
    let applied = target.bindings[usize::from(tag)].applied;
    let (limit, wording) = (&*rules.limits[applied.limit].spec, &plan.wordings[applied.limit]);
    // A handler's answer is for a limit that is reached, not for a request that is itself at fault.
    let is_handled = !matches!(reason, Reason::MissingKey | Reason::Replaced | Reason::Shutdown);
    let index = if is_handled { applied.handler } else { 0 };
    let (handler, default_status) = (&rules.config.handlers[index], status(limit, reason));
    (exchange.outcome, exchange.refused_by, exchange.reason) =
        (Outcome::Refused, Some(tag), reason.label());
    if rules.config.handlers[applied.handler].log {
        wording.log.note(limit, &target.place, exchange, reason);
    }
    let seconds = retry_after.map(|wait| wait.div_ceil(SECOND));
    let (service, method) = (&*target.place.service, &*target.place.method);
    let values =
        Placeholders { retry_after: seconds.unwrap_or(0), limit: &limit.name, service, method };

    let mut response = if let Some(custom) = &plan.custom_handlers[index] {
        let (verb, uri, headers) = (request.method(), request.uri(), request.headers());
        let (status, retry_after) = (default_status, retry_after.map(Duration::from_micros));
        custom.respond(&Rejection {
            service,
            method,
            limit: &limit.name,
            status,
            retry_after,
            verb,
            uri,
            headers,
        })
    } else if handler.upstream.is_some() {
        Response::default()
    } else if exchange.is_grpc {
        grpc_refusal(limit, verdict)
    } else if let Some(body) = &handler.body {
        let mut response = Response::new(body.render(&values).into());
        *response.status_mut() = handler.status.unwrap_or(default_status);
        response
            .headers_mut()
            .insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain; charset=utf-8"));
        response
    } else {
        let blockers = claims.iter().filter(|claim| claim.blocker().is_some());
        let body = if reason == Reason::Spent && blockers.clone().count() == 1 {
            wording.body.clone()
        } else {
            let names = blockers.map(|claim| &*rules.limit(target, claim.tag).spec.name);
            problem_body(limit, reason, &Vec::from_iter(names))
        };
        fault::problem(handler.status.unwrap_or(default_status), body, HeaderMap::with_capacity(6))
    };
    let headers = response.headers_mut();
    for (name, value) in &handler.headers {
        if !(exchange.is_grpc && name == header::CONTENT_TYPE) {
            HeaderValue::try_from(value.render(&values))
                .map(|value| headers.insert(name, value))
                .ok();
        }
    }
    if let Some(seconds) = seconds {
        headers.entry(header::RETRY_AFTER).or_insert(seconds.into());
    }
    if handler.upstream.is_some() {
        exchange.extra_headers = Some(Box::new(response.into_parts().0.headers));
        return Decision::Forward(plan.fallback(index));
    }
    exchange.status = if exchange.is_grpc { default_status } else { response.status() }.as_u16();
    Decision::Refuse(response)
}

fn grpc_refusal(limit: &config::Limit, verdict: Verdict) -> Response<Bytes> {
    let code = match verdict.reason {
        Reason::MissingKey => GrpcCode::InvalidArgument,
        Reason::Replaced => GrpcCode::Aborted,
        Reason::Shutdown => GrpcCode::Unavailable,
        _ => GrpcCode::ResourceExhausted,
    };
    let mut response = fault::grpc(code, &detail(limit, verdict.reason));
    // A negative pushback tells the client not to retry.
    let pushback = verdict.retry_after.map_or(-1, |wait| wait.div_ceil(MILLISECOND) as i64);
    response.headers_mut().insert(&GRPC_PUSHBACK, pushback.into());
    response
}

/// Logs a limit's first refusal at once, and then one summary for each interval.
pub(super) struct RefusalLog {
    edge: LeadingEdge,
    unlogged: AtomicU64,
}

impl RefusalLog {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { edge: LeadingEdge::new(LOG_INTERVAL), unlogged: AtomicU64::new(0) })
    }

    fn note(
        self: &Arc<Self>,
        limit: &config::Limit,
        at: &config::Place,
        exchange: &Exchange,
        reason: Reason,
    ) {
        if self.unlogged.load(Relaxed) == 0 && self.edge.try_fire() {
            let (service, method, client) = (&at.service, &at.method, exchange.client.ip);
            tracing::warn!(limit = limit.name, service, method, %client, reason = reason.label(), "refused a request");
            return;
        }
        self.unlogged.fetch_add(1, Relaxed);
        if self.edge.request_flush() {
            let (log, limit, place) =
                (Arc::clone(self), limit.name.clone(), limit.place.to_string());
            tokio::spawn(async move {
                log.edge.flush_due().await;
                log.edge.mark();
                if let count @ 1.. = log.unlogged.swap(0, Relaxed) {
                    tracing::warn!(limit, place, "refused {count} more requests");
                }
            });
        }
    }
}
