//! The file is live, and a bad one changes nothing.

use std::fs;
use std::os::unix::fs::symlink;

use crate::harness::*;

fn rate(count: u64) -> String {
    format!("limits: {{ a: {{ key: ip, rate: {count}/h }} }}")
}

#[tokio::test]
async fn every_way_of_saving_is_applied() {
    let (proxy, _upstream) = start(&rate(10)).await;
    let (file, text) = (proxy.file(), |count| proxy.complete(&rate(count)));

    let modified = fs::metadata(&file).unwrap().modified().unwrap();
    proxy.save(&rate(11));
    fs::File::options().write(true).open(&file).unwrap().set_modified(modified).unwrap();
    proxy.until_metric("limit_value", 11).await;

    proxy.write("draft", text(12));
    fs::rename(proxy.path("draft"), &file).unwrap();
    proxy.until_metric("limit_value", 12).await;

    fs::remove_file(&file).unwrap();
    proxy.until_metric("config_last_reload_successful", 0).await;
    proxy.save(&rate(13));
    proxy.until_metric("limit_value", 13).await;

    // A ConfigMap: the file is a link through `..data`, which is swapped for each version.
    for count in [14, 15, 16] {
        fs::create_dir(proxy.path(&format!("..{count}"))).unwrap();
        proxy.write(&format!("..{count}/config"), text(count));
        symlink(format!("..{count}"), proxy.path("..data_tmp")).unwrap();
        fs::rename(proxy.path("..data_tmp"), proxy.path("..data")).unwrap();
        if count == 14 {
            symlink("..data/config", proxy.path("draft")).unwrap();
            fs::rename(proxy.path("draft"), &file).unwrap();
        }
        proxy.until_metric("limit_value", count).await;
    }
    let reloads = proxy.metric("config_reloads_total").await;
    proxy.signal("HUP");
    proxy.until_metric("config_reloads_total", reloads + 1).await;
}

#[tokio::test]
async fn bad_files_give_one_error_each_and_the_old_rules_serve() {
    let (proxy, _upstream) = start(&rate(1)).await;
    let mut kept = proxy.raw("GET / HTTP/1.1\r\nhost: a\r\n\r\n").await;
    assert_has(&kept.read_to("\"verb\"").await, &["200 OK"]);
    for (failures, text) in (1..).zip(["", "limits:\n  a:\n    rat: 5/s\n"]) {
        proxy.write("sluicegate.yaml", text);
        proxy.until_metric(r#"config_reloads_total result="failure""#, failures).await;
        assert_eq!(proxy.call("/").status().await, 429);
    }
    proxy.save(&rate(2));
    proxy.until_metric("config_last_reload_successful", 1).await;
    kept.send("GET / HTTP/1.1\r\nhost: a\r\n\r\n").await;
    assert_has(&kept.read_to("\"verb\"").await, &["200 OK"]);
    assert_eq!(proxy.log().matches("ERROR").count(), 2);
    assert_has(
        &proxy.log(),
        &[
            "has no `services`",
            "sluicegate.yaml:3: limits.a.rat: unknown key `rat`; did you mean `rate`?",
        ],
    );
}

#[tokio::test]
async fn a_burst_of_saves_is_few_reloads_and_the_last_wins() {
    let (proxy, _upstream) = start(&rate(100)).await;
    for count in 1..=20 {
        proxy.save(&rate(count));
        tokio::time::sleep(std::time::Duration::from_millis(50)).await;
    }
    proxy.until_metric("limit_value", 20).await;
    assert!(proxy.metric("config_reloads_total").await <= 4);
}

#[tokio::test]
async fn usage_carries_over_a_retune_and_a_removal_but_not_a_new_key() {
    let (proxy, _upstream) = start(&rate(100)).await;
    assert_eq!(proxy.call("/").passes(30).await, 30);
    let report = proxy.reload(&rate(50)).await;
    assert_has(
        &report["changes"][0].to_string(),
        &["was rate 100/h", "now rate 50/h", "carries over"],
    );
    assert_eq!(proxy.call("/").passes(25).await, 20);

    proxy.reload("").await;
    assert_eq!(proxy.call("/").passes(3).await, 3);
    proxy.reload(&rate(52)).await;
    assert_eq!(proxy.call("/").passes(5).await, 2);

    proxy.reload("limits: { a: { key: host, rate: 4/h } }").await;
    assert_eq!(proxy.call("/").passes(5).await, 4);
    assert_has(&proxy.log(), &["is removed", "its counter restarts"]);
}

#[tokio::test]
async fn settings_that_need_a_restart_are_named_and_the_rest_applies() {
    let (proxy, _upstream) = start(&rate(1)).await;
    let report = proxy
        .reload(&format!(
            "workers: 3\nkey_secret: s\nstore: redis://{}\n{}",
            free_address(),
            rate(2)
        ))
        .await;
    assert_has(
        &report["warnings"].to_string(),
        &["`workers`, `store`, `key_secret` needs a restart"],
    );
    assert_eq!(proxy.call("/").passes(3).await, 2);
}

#[tokio::test]
async fn reloads_under_load_drop_no_request_and_forgive_none() {
    let yaml = |slots: usize| {
        format!("limits: {{ a: {{ rate: 300/day }}, b: {{ concurrency: {slots} }} }}")
    };
    let (proxy, _upstream) = start(&yaml(100)).await;
    let load = futures_util::future::join_all((0..4).map(|_| proxy.call("/").times(100)));
    let (statuses, ()) = tokio::join!(load, async {
        for slots in 101..130 {
            proxy.reload(&yaml(slots)).await;
        }
    });
    assert_eq!((count(&statuses.concat(), 200), count(&statuses.concat(), 429)), (300, 100));
}
