from django.contrib import auth, messages
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import reverse
from django.views.decorators.http import require_POST

from .models import Product


def newest():
    return Product.objects.order_by("-pk")[:20]


def home(request):
    return render(request, "shop/home.html", {"products": newest()})


def product(request, pk):
    return render(request, "shop/product.html", {"product": get_object_or_404(Product, pk=pk)})


@require_POST
def log_out(request):
    auth.logout(request)
    messages.info(request, "You are logged out.")
    return redirect("shop:home")


def front_pages():
    """What the warm-up loads: the home page and the pages that it links to."""
    return [reverse("shop:home"), *(each.get_absolute_url() for each in newest())]
