"""What operators and admins do, in a process that is set up for the cluster's database.

It calls the functions that the admin's pages call, so that these tests do not depend on any form.
"""

import os
import zlib

import django


def set_up(env):
    os.environ.update(env, DJANGO_SETTINGS_MODULE="portal.settings")
    django.setup()


def decide(verb, action, who, groups, options):
    from consistency.base.connections.loops import run_sync
    from consistency.operations import decide

    operator = decide.Operator(user_id(who), who, groups)
    return run_sync(getattr(decide, verb)(action, operator, **options))


def add_rule(fields):
    from consistency.approvals.models import Rule

    rule = Rule(name="A rule", **fields)
    rule.full_clean()
    rule.save()
    return rule.id


def change_rule(rule, fields):
    from consistency.approvals.models import Rule

    row = Rule.objects.get(id=rule)
    vars(row).update(fields)
    row.save()


def delete_rule(rule):
    from consistency.approvals.models import Rule

    Rule.objects.get(id=rule).delete()


def key_owned_by(who, client_key):
    """A new key with every scope, for the same client as `client_key`."""
    from django.contrib.auth.models import User

    from portal.access.keys import digest_of, issue_key
    from portal.access.models import ApiKey

    owner, _ = User.objects.get_or_create(id=user_id(who), username=who)
    model = ApiKey.objects.get(digest=digest_of(client_key))
    return issue_key(ApiKey(client=model.client, scopes=model.scopes, owner=owner))


def user_id(who):
    return zlib.crc32(who.encode()) // 2
